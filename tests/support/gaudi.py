"""A machine with Gaudi cards."""

from tests.support.machines import Machine


def gaudis(opening=range(4), old=False):
    """Neither the bus nor the device files are in the order of the modules."""
    machine = Machine().having({"dev/null": ""})
    for number, (bus, node, module) in enumerate([(0x30, 1, 2), (0x10, 0, 1), (0x40, 1, 3), (0x20, 0, 0)]):
        address = machine.pci(bus, "1da3:1060", "1200", node, driver="habanalabs")
        if old:
            folder = f"sys/class/habanalabs/hl{number}"
            machine.having({f"{folder}/pci_addr": address, f"{folder}/module_id": module})
        else:
            machine.links[f"sys/class/accel/accel{number}/device"] = "/" + machine.folder_of(address)
            machine.having({f"{machine.folder_of(address)}/module_id": module})
        if module in opening:
            machine.having({f"dev/hl{number}" if old else f"dev/accel/accel{number}": ""})
    machine.links["sys/class/accel/accel4/device"] = "/" + machine.folder_of(machine.pci(9, "8086:7d1d", "1200", 0))
    return machine
