package harness

// Cost is what the simulator counts of a rank's work. Peers' memory is the device memory that the rank has
// imported from them, and the host memory that it has mapped from them.
type Cost struct {
	Launches         uint64 `json:"launches"`
	PeerReadBytes    uint64 `json:"peer_read_bytes"`
	PeerWrittenBytes uint64 `json:"peer_written_bytes"`
	PeerPolls        uint64 `json:"peer_polls"`
}

// AddCost calls work on the simulator, and adds the cost of what it runs to total. Work must wait for what it
// enqueues, and the other ranks of this process must keep still meanwhile.
func (r *Rank) AddCost(total *Cost, work func() error) error {
	cost, err := countCost(r.mappings.list(), work)
	total.Launches += cost.Launches
	total.PeerReadBytes += cost.PeerReadBytes
	total.PeerWrittenBytes += cost.PeerWrittenBytes
	total.PeerPolls += cost.PeerPolls
	return err
}
