"""A small machine in hwloc's XML."""

XML = """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="{version}"><object type="Machine" cpuset="0x0000000f" allowed_cpuset="0x0000000e">
<object type="Package" os_index="0" cpuset="0x3"><object type="NUMANode" os_index="0" cpuset="0x3" local_memory="8192"/>
  <object type="NUMANode" os_index="2" cpuset="0x3" local_memory="4096"/>
  <object type="L3Cache" depth="3" cpuset="0x3"><object type="Core" cpuset="0x3"/></object>
  <object type="Bridge" bridge_pci="0000:[00-01]">
    <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0380 [1002:7408]">
    <object type="OSDev" name="rsmi1"/></object>
    <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0207 [15b3:101b]">
      <object type="OSDev" name="mlx5_0"><info name="Port1State" value="4"/></object></object></object></object>
<object type="Package" os_index="1" cpuset="0xc"><object type="NUMANode" os_index="1" cpuset="0xc" local_memory="8192"/>
  <object type="Core" cpuset="0xc"/>
  <object type="Bridge" bridge_pci="0000:[80-81]">
    <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0380 [1002:7408]">
    <object type="OSDev" name="rsmi0"/></object>
    <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0200 [17db:0501]"/></object></object>
</object></topology>"""
