package bench

import "github.com/epmesh/epmesh/cmd/epbench/internal/harness"

// Identity is what two measurements must share to be compared. The seed is no part of it, and a file counts by
// what it holds, not by its path.
func (m *Measurement) Identity() []harness.Setting {
	return append([]harness.Setting{
		harness.Flag("--device", m.Device), harness.Flag("--phased", m.Phased), harness.Flag("--ranks", m.Ranks),
		harness.Flag("--transport", m.Transport), harness.Flag("--workers", m.Workers), harness.Flag("--channels", m.Channels),
		harness.Flag("--window", m.Window), harness.Flag("--multiprocessors", m.Multiprocessors), harness.Flag("--threads", max(m.Threads, 1)),
	}, append(m.Options.Settings(), harness.Flag("--uneven", m.Uneven), harness.Flag("a --routing with the digest", m.RoutingDigest))...)
}
