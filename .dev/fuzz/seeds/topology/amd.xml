<system version='2'><cpu numaid='-1'>
<pci busid='0:5:0.0' class='0x120000' vendor='0x1002'><gpu><xgmi target='0:6:0.0' count='1'/></gpu></pci>
<pci busid='0:5:0.1' class='0x120000' vendor='0x1002'/><pci busid='0:7:0.0' class='0x020000'/>
<nic><net name='e&amp;th0' speed='10000'/></nic></cpu></system>
