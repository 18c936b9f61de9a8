"""Start ranks on the cores, memory and network adapter next to their accelerators.

The names in `__all__` are the public API; the subpackages are not. Each is loaded when first used.
"""

__version__ = "0.1.0"
__all__ = [
    "BindlaunchError",
    "InputError",
    "LaunchError",
    "PlacementError",
    "Plan",
    "RankPlan",
    "Topology",
    "bind",
    "make_plan",
    "probe",
    "run",
]

TYPE_CHECKING = False  # importing `typing` for it would cost more than the rest of this file
if TYPE_CHECKING:
    from bindlaunch.api import bind, make_plan, probe, run
    from bindlaunch.errors import BindlaunchError, InputError, LaunchError, PlacementError
    from bindlaunch.policies.plan import Plan, RankPlan
    from bindlaunch.topology.model import Topology
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'bindlaunch' has no attribute {name!r}")
        from importlib import import_module

        homes = {"Plan": "policies.plan", "RankPlan": "policies.plan", "Topology": "topology.model"}
        return getattr(
            import_module(f"bindlaunch.{'errors' if name.endswith('Error') else homes.get(name, 'api')}"), name
        )

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
