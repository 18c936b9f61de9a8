"""All that the engine is told about a job. It is plain data, whoever has planned it."""

from typing import NamedTuple, Optional

from bindlaunch.job.events import Offer, Rules
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Plan


class Joining(NamedTuple):
    """How a node finds the others of its job."""

    address: str  # of the coordinator
    port: int
    identity: str  # tells this job from any other that has the same secret
    pod_secret: Optional[str]  # what a platform has told only this job's pods
    node_timeout_s: float

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


class JobSpec(NamedTuple):
    plan: Plan  # of this node. If it joins others, the ranks' numbers are a guess until an attempt starts
    supervision: Supervision
    rules: Rules
    offer: Offer
    joining: Optional[Joining] = None
    journal: Optional[str] = None  # a file of its own, in place of one in the user's history
    run_folder: Optional[str] = None  # for the ranks' logs and run.json
    verbose: bool = False
    # Slurm may signal the ranks before us. A trial waits for that, so that it is not taken as finished or failed.
    late_signal_s: float = 0.0
    is_in_slurm: bool = False
