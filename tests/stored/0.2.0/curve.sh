echo "$BINDLAUNCH_TRIAL_ID" >> ran
x=$(echo "$1 $2" | tr -dc 0-9)
echo "loss 99"
echo "loss $x"
[ "$x" != 50 ] || exec sleep 60
