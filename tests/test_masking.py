import os
import shlex

import pytest

from bindlaunch import userfile
from bindlaunch.masking import masked_text, masked_variables, masked_words, secret_values


@pytest.mark.parametrize(
    "line",
    [
        "train.py --hub_token HUSH --lr 0.1",
        "train.py --api-key=HUSH --lr=0.1",
        "train.py -password HUSH next",
        "train.py hub.token=HUSH +logger.apiKey=HUSH lr=3",
        "train.py --db postgres://HUSH@host/db",
        "train.py --data 'https://host/x?v=1&X-Amz-Signature=HUSH'",
        "sh -c 'train.py --lr 1 --token HUSH'",
        """train.py --config '{"lr": 1, "password": HUSH'""",
    ],
)
def test_only_the_secrets_of_a_command_line_are_masked(line):
    words = shlex.split(line.replace("HUSH", "hunter2"))
    assert masked_words(words) == shlex.split(line.replace("HUSH", "***"))
    assert secret_values({}, words=words) == ("hunter2",)


def test_every_value_of_our_own_env_option_is_masked():
    assert masked_words(["--env", "A=b=c", "--env=D=e", "f=g"]) == ["--env", "A=***", "--env=D=***", "f=g"]


def test_a_command_line_without_secrets_stays():
    words = shlex.split(
        "t.py --max_tokens 5 --pad_token x --input_key y --use_auth_token --author me token x me@host:/a b=1"
    )
    words.append("git+https://host/project@main")
    assert masked_words(words) == words


def test_a_known_value_is_masked_wherever_it_stands():
    env = {"MINE": "innocent", "SHORT": "1", "HF_TOKEN": "telling", "DB": "pg://me:in-a-url@h", "HOME": "/home/me"}
    secrets = secret_values({**env, "PEM": "first line\nsecond line"}, own={"MINE", "SHORT", "PEM"})
    said = "1 innocent, telling, in-a-url, second line in /home/me"
    assert masked_text(said, secrets) == "1 ***, ***, ***, *** in /home/me"
    assert masked_words(["-x", "a-innocent"], secrets) == ["-x", "a-***"]
    shown = {"MINE": "***", "SHORT": "***", "HF_TOKEN": "***", "DB": "pg://***@h", "HOME": "/home/me"}
    assert masked_variables(env, own={"MINE", "SHORT"}) == shown


def test_a_named_secret_takes_the_rest_of_its_line_only():
    assert masked_text("AuthError: bad token=a b\nnext") == "AuthError: bad token=***\nnext"


@pytest.mark.parametrize("exists", [False, True])
def test_a_private_file_is_private_whatever_was_there(exists):
    for name in ("replaced", "opened") if exists else ():
        userfile.replace(name, "old")
        os.chmod(name, 0o644)
    userfile.replace("replaced", "new", private=True)
    os.close(userfile.create("opened", os.O_WRONLY | os.O_APPEND, private=True))
    assert [os.stat(name).st_mode & 0o777 for name in ("replaced", "opened")] == [0o600, 0o600]
