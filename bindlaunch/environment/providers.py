"""The list. Where two providers give one variable, the later wins, and None takes it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bindlaunch.environment import ascend, binding, frameworks, job, supervision, user
from bindlaunch.environment.subject import Provider, Subject
from bindlaunch.policies.plan import Variables

PROVIDERS: tuple[Provider, ...] = (
    job.identity,
    job.master,
    job.torchrun_agent,
    job.trial,
    job.python_path,
    supervision.first_attempt,
    binding.devices,
    binding.adapters,
    binding.threads,
    binding.audit,
    ascend.rank_table,
    ascend.rank_in_table,
    ascend.hccl,
    ascend.msrun,
    frameworks.deepspeed,
    frameworks.jax,
    frameworks.tensorflow,
    frameworks.lightning,
    user.variables,
    ascend.thread_binding,
)
# Under --follow the target is no rank, and its workers get their numbers from it.
OF_A_FOLLOWED_TARGET: tuple[Provider, ...] = (
    job.trial,
    job.python_path,
    supervision.first_attempt,
    binding.devices,
    binding.adapters,
    ascend.rank_table,
    ascend.hccl,
    user.variables,
)
OF_A_WORKER: tuple[Provider, ...] = (binding.adapters, binding.threads, binding.audit, ascend.thread_binding)


def variables(subject: Subject, providers: Sequence[Provider] = PROVIDERS) -> Mapping[str, str]:
    env: dict[str, str] = {}
    subject = subject._replace(rank=subject.rank._replace(env=env))
    for provider in providers:
        for name, value in provider(subject).items():
            if value is None:
                env.pop(name, None)
            else:
                env[name] = str(value)
    return Variables(env)
