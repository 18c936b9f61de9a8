echo "$2" >> ran
echo "accuracy 0.$2"
echo "{\"loss\": $2}" > "$BINDLAUNCH_METRICS"
[ ! -e "fail-$2" ] || exit 3
[ ! -e "hold-$2" ] || { rm "hold-$2"; exec sleep 60; }
