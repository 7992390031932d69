<?xml version="1.0"?>
<system version="1">
  <!-- Two GPUs and a NIC below a switch. -->
  <cpu numaid="0" affinity="00000001,000000f0">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:01:00.0" class="0x030200" link_speed="Unknown" link_width="0">
        <gpu sm="90"><nvlink target="0000:02:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:02:00.0"><gpu sm="90"><nvlink count="18" tclass="0x068000"/></gpu><gpu/></pci>
      <pci busid="0000:03:00.0" class="0x020700"><nic><net name="mlx5_0" speed="400000" port="1"/></nic></pci>
    </pci>
  </cpu>
</system>
