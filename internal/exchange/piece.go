package exchange

// pieceBytes is the size of the rows that each thread works on between two turns of the channels. They are then
// still in the cache when they are sent.
const pieceBytes = 256 << 10

// PieceRows returns the number of rows that a CPU's threads work on between two turns of the channels.
func PieceRows(threads, rowBytes int) int { return max(1, threads*pieceBytes/rowBytes) }

// Progress sends and receives what it can without waiting. A CPU calls it in the midst of long work on one chunk:
// a peer whose socket is full could otherwise not start on that chunk until this rank had finished it.
func (g *Group) Progress() {
	for g.sends && g.driver.Poll() {
	}
}
