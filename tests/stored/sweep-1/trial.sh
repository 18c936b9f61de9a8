echo "{\"loss\": $2}" > "$BINDLAUNCH_METRICS"; [ "$2" = 1 ] || [ -e manifest.json ]
