"""Start ranks on the cores, memory and network adapter next to their accelerators.

The names in `__all__` are the public API; the subpackages are not. Each is loaded when first used.
"""

__version__ = "0.3.0"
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
    from bindlaunch.api.binding import bind
    from bindlaunch.api.launching import make_plan, probe, run
    from bindlaunch.errors import BindlaunchError, InputError, LaunchError, PlacementError
    from bindlaunch.policies.plan import Plan, RankPlan
    from bindlaunch.topology.model import Topology
else:
    _HOMES = {
        **dict.fromkeys(("BindlaunchError", "InputError", "LaunchError", "PlacementError"), "errors"),
        **dict.fromkeys(("Plan", "RankPlan"), "policies.plan"),
        **dict.fromkeys(("make_plan", "probe", "run"), "api.launching"),
        "Topology": "topology.model",
        "bind": "api.binding",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bindlaunch' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"bindlaunch.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
