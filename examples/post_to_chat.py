"""A command for --on-event, which posts failures, stalls and the end to a chat.

CHAT_WEBHOOK holds the address of an incoming webhook that takes {"text": ...}, as those of Slack and Mattermost do.
"""

import html
import json
import os
import sys
import urllib.request

event = json.load(sys.stdin)
if event["event"] != "restart":
    # The text quotes a rank, and a chat would read <!channel> in it as markup.
    text = html.escape(f"job {event['job']}: {event['text']}", quote=False)
    body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(os.environ["CHAT_WEBHOOK"], body, headers), timeout=15).close()
