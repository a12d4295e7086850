package cuda

// PCIAddress returns where the GPU is on the bus, such as "0000:3B:00.0". With it, a UCX transport finds the nearest NIC.
func (d *Device) PCIAddress() string { return d.context.PCIBusID }
