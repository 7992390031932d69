<system version="1">
  <cpu numaid="0" affinity="0000000f">
    <pci busid="0000:11:00.0" class="0x060400" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:13:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu sm="90">
          <nvlink target="ffff:ff:ff.0" count="12" tclass="0x068000"/>
          <nvlink target="0000:21:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:14:00.0" class="0x020000" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" speed="400000" port="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="000000f0">
    <pci busid="0000:21:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16">
      <gpu/>
    </pci>
    <pci busid="0000:22:00.0" class="0x020000" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic>
        <net name="eth0" speed="25000" port="0"/>
      </nic>
    </pci>
    <pci busid="0000:31:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16">
      <gpu>
        <xgmi target="0000:21:00.0" count="1" tclass="0x030200"/>
      </gpu>
    </pci>
  </cpu>
</system>
