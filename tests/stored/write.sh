#!/bin/sh
# Have a release write the files of tests/stored/VERSION. Needs root, for a neutral folder and host name:
#   PYTHONPATH=the-release's-source unshare --uts --mount sh tests/stored/write.sh PYTHON MACHINE.tar.gz tests/stored/VERSION
# PYTHON should have Optuna and a neutral path, which ends up in the stacks of the job that hangs.
# MACHINE.tar.gz is a made-up machine, such as examples/dgx-a100.tar.gz.
set -eu
python=$1 machine=$(realpath "$2") target=$(realpath "$3")
B() { "$python" -m bindlaunch "$@"; }
hostname node1
mount -t tmpfs none /mnt
mkdir /mnt/job
cd /mnt/job
ln -s "$python" python

B capture --topology "$machine" capture.tar.gz
B topo --topology capture.tar.gz --format json > topo.json
B plan --topology capture.tar.gz --nproc-per-node 8 --ib single --format json > plan.json

B --nproc-per-node 2 --cpu off --log-dir logs --max-restarts 1 \
  sh -c 'echo "hello $RANK"; [ "$RANK$TORCHELASTIC_RESTART_COUNT" != 10 ] || exit 7'

cat > trial.sh <<'END'
echo "$2" >> ran
echo "accuracy 0.$2"
echo "{\"loss\": $2}" > "$BINDLAUNCH_METRICS"
[ ! -e "fail-$2" ] || exit 3
[ ! -e "hold-$2" ] || { rm "hold-$2"; exec sleep 60; }
END
for name in finished interrupted queued; do
  cat > $name.yaml <<'END'
format: 1
command: sh trial.sh
hyperparameters:
  x: [1, 2, 3]
default_parameters: {lr: 1e-3, amp: true, name: café}
sweep: {parallel: 1}
END
done
cat > search.yaml <<'END'
x-common: &common {steps: 010, betas: [0.9, 0.98], -w: no, skip: null, shift: -1e-3}
command: [python, train.py, "a b"]
hyperparameters:
  lr: {min: 1e-5, max: 1e-2, log: true}
  width: {min: 16, max: 64, step: 16}
  fp16: [true, false]
default_parameters: {<<: *common, out: "runs/{trial_id}"}
device_parameters:
  A100: {batch: 64}
  other: {batch: 8}
  none: {batch: 1}
launch: {timeout: 1h, hang-timeout: 10m, grace: 5, ulimit: [core=0], no_hyperthreads: true}
sweep: {search-type: random, trials: 4, seed: 1, retries: 1}
slurm: {time: 2h, gpus: 1, partition: gpu, modules: [pytorch/2.5]}
END
B sweep search.yaml --topology capture.tar.gz --print > search.txt
for encoding in UTF-16 WINDOWS-1252; do
  sed 's/$/\r/' finished.yaml | iconv -f UTF-8 -t $encoding > "$(echo $encoding | tr A-Z a-z).yaml"
done

touch fail-2
B sweep finished.yaml || true
rm fail-2
B sweep finished.yaml --results --metric 'accuracy=accuracy (\S+)' --format json > finished.json

touch hold-2
"$python" -m bindlaunch sweep interrupted.yaml &
while [ -e hold-2 ]; do sleep 0.1; done
kill $!
wait $! || true

# With no sbatch to be found, the script and its manifest are saved all the same.
PATH=/nowhere B submit --launcher bindlaunch --time 10m --trials-per-job 2 queued.yaml -- /bin/sh trial.sh || true

if ! B --version | grep -qF 0.1.0; then
  # A job that hangs.
  printf 'import time\nprint("step 1")\ntime.sleep(60)\n' > hangs.py
  PYTHON_EXEC=./python B --nproc-per-node 2 --cpu off --log-dir hung --hang-timeout 3 hangs.py || true
  B why hung --format json > hung.json
  B why logs --format json > why.json

  # Searches, early stopping, and the files of other tools.
  cat > curve.sh <<'END'
echo "$BINDLAUNCH_TRIAL_ID" >> ran
x=$(echo "$1 $2" | tr -dc 0-9)
echo "loss 99"
echo "loss $x"
[ "$x" != 50 ] || exec sleep 60
END
  cat > bayes.yaml <<'END'
format: 2
variables: {TAG: a}
command: sh curve.sh
hyperparameters:
  x: {min: 1, max: 40}
  model, opt.batch: [[small, 64], [large, 8]]
  amp: [true, false]
exclude: [{model: large, amp: false}]
default_parameters: {out: "runs/{TAG}/{model}"}
env: {NAME: "{TAG}-{x}", MODE: plain}
sweep: {search-type: bayes, trials: 3, goal: loss=min, parallel: 1}
END
  sed 's,command: sh,command: /bin/sh,' bayes.yaml > queued-bayes.yaml
  cat > stopped.yaml <<'END'
command: sh curve.sh
hyperparameters: {x: [2, 50]}
default_parameters: {out: "runs/{x}"}
sweep: {early-stop: 2, goal: loss=min, parallel: 1}
END
  cat > wandb.yaml <<'END'
command: [sh, curve.sh, "${args}"]
method: grid
metric: {name: loss}
parameters:
  x: {distribution: q_uniform, min: 1, max: 3, q: 1}
END
  for name in bayes stopped wandb; do
    B sweep $name.yaml --env TYPED=1 --format json > $name.json
  done
  B sweep --dir multirun.sweep --goal loss=min --format json --multirun -- sh curve.sh x=1,2 > multirun.json
  PATH=/nowhere B submit --launcher bindlaunch --time 10m --trials-per-job 2 queued-bayes.yaml || true
fi

rm ran python
cp -R . "$target"
