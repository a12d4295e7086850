package wire

// A window holds what a rank shows its peers:
//
//	a line for each rank    its lease and signals
//	for each area           the outbox, the slot rows, the partial sums
//	for each area           Out
//
// Out comes last because its size alone may differ between ranks.
// A peer that cannot map the window has an inbox instead, which the window's owner fills:
//
//	one line
//	for each area           an image of the outbox, the returned rows
//
// An outbox is a Header, the routes, the weights, and one row for each token.

// LineBytes is the size of a line: one cache line.
const LineBytes = 64

const sectionAlign = 256

// Layout gives every offset and size for a shape, in bytes unless it says rows.
type Layout struct {
	Shape

	RoutesAt, WeightsAt, RowsAt int // within an outbox
	RowStride, ScalesAt         int // of a row there
	OutBytes                    int // one row of expert output

	Capacity int // rows of In and Out
	SlabRows int // rows whose scales form one matrix: an expert's if batched, else all

	// The scales of In. Word w of row r lies at
	// r/SlabRows*ScaleSlabStride + r%SlabRows*ScaleRowStride + w*ScaleColumnStride.
	// ScaleWords is 0 if a row's scale bytes make no whole number of words.
	ScaleWords, ScaleRowStride, ScaleColumnStride, ScaleSlabStride int

	Area  [MaxAreas]Area
	inbox View

	WindowBytes  int
	InboxBytes   int
	PrivateBytes int
}

// Area is where one step in flight has its data.
type Area struct {
	// In the window.
	Outbox   int
	SlotRows int // int32 [rank][token][slot]: the row that a received slot became, or -1
	Partials int // [rank][token] rows of the local combine
	Out      int

	// In the private memory, which no peer reads.
	In, Scales, Sources, Counts, Offsets int
}

// View says where a reader finds one rank's data, within that rank's window or within the inbox for it.
type View struct {
	Line   int
	Outbox [MaxAreas]int

	// Returns holds ReturnRows rows. If Indexed, SlotRows gives the row of each of the reader's slots.
	// Otherwise the row is the slot's own number, or for the local combine the token's.
	Returns    [MaxAreas]int
	ReturnRows int
	SlotRows   [MaxAreas]int
	Indexed    bool
}

// Cursor lays out sections one after another.
type Cursor int

// Take returns the offset of a new section of the given size.
func (c *Cursor) Take(bytes int) int {
	at := int(*c)
	*c += Cursor(RoundUp(bytes, sectionAlign))
	return at
}

// RoundUp returns the least multiple of unit that is not below n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// NewLayout lays out a shape that is within the limits.
func NewLayout(s Shape) *Layout {
	l := &Layout{Shape: s, OutBytes: 2 * s.Hidden}
	switch s.Format {
	case Plain:
		l.PayloadBytes, l.ScaleBytes = 2*s.Hidden, 0
	case FP8, FP8Pow2:
		l.PayloadBytes, l.ScaleBytes = s.Hidden, RoundUp(s.Hidden, Block)/Block*4
	}
	l.ScalesAt = RoundUp(l.PayloadBytes, 16)
	l.RowStride = RoundUp(l.ScalesAt+l.ScaleBytes, 64)

	l.sizeRows()
	l.layOutShared()
	l.layOutPrivate()
	return l
}

func (l *Layout) sizeRows() {
	tokens := l.Ranks * l.MaxTokens
	if l.Batched {
		l.Capacity, l.SlabRows = l.MaxLocal*tokens, tokens
	} else {
		l.Capacity = RoundUp(tokens*min(l.TopK, l.MaxLocal)+l.MaxLocal*(l.Alignment-1), l.Alignment)
		l.SlabRows = l.Capacity
	}

	if l.ScaleBytes%4 == 0 {
		l.ScaleWords = l.ScaleBytes / 4
	}
	if l.Scales == ScaleUE8M0 {
		l.ScaleWords = RoundUp(l.ScaleWords, 4) / 4
	}
	if l.Scales == ScaleRows {
		l.ScaleRowStride, l.ScaleColumnStride = l.ScaleBytes, 4
		l.ScaleSlabStride = l.SlabRows * l.ScaleBytes
	} else {
		l.ScaleRowStride, l.ScaleColumnStride = 4, RoundUp(4*l.SlabRows, 16)
		l.ScaleSlabStride = l.ScaleWords * l.ScaleColumnStride
	}
}

func (l *Layout) layOutShared() {
	slots := l.MaxTokens * l.TopK
	l.RoutesAt = HeaderBytes
	l.WeightsAt = RoundUp(l.RoutesAt+4*slots, 64)
	l.RowsAt = RoundUp(l.WeightsAt+4*slots, sectionAlign)
	outboxBytes := l.RowsAt + l.MaxTokens*l.RowStride

	partialRows := 0
	l.inbox.ReturnRows = slots
	if l.Local {
		partialRows, l.inbox.ReturnRows = l.Ranks*l.MaxTokens, l.MaxTokens
	}

	var window, inbox Cursor
	window.Take(l.Ranks * LineBytes)
	inbox.Take(LineBytes)
	for a := range l.Areas {
		l.Area[a].Outbox = window.Take(outboxBytes)
		l.Area[a].SlotRows = window.Take(4 * l.Ranks * slots)
		l.Area[a].Partials = window.Take(partialRows * l.OutBytes)
		l.inbox.Outbox[a] = inbox.Take(outboxBytes)
		l.inbox.Returns[a] = inbox.Take(l.inbox.ReturnRows * l.OutBytes)
	}
	for a := range l.Areas {
		l.Area[a].Out = window.Take(l.Capacity * l.OutBytes)
	}
	l.WindowBytes, l.InboxBytes = int(window), int(inbox)
}

func (l *Layout) layOutPrivate() {
	var private Cursor
	for a := range l.Areas {
		area := &l.Area[a]
		area.Counts = private.Take(4 * l.MaxLocal)
		area.Offsets = private.Take(4 * (l.MaxLocal + 1))
		area.Sources = private.Take(8 * l.Capacity)
		area.Scales = private.Take(l.Capacity / l.SlabRows * l.ScaleSlabStride)
		area.In = private.Take(l.Capacity * l.PayloadBytes)
	}
	l.PrivateBytes = int(private)
}

// WithMaxLocal returns the layout of a peer that differs only in how many experts it can hold.
func (l *Layout) WithMaxLocal(experts int) *Layout {
	s := l.Shape
	s.MaxLocal = experts
	return NewLayout(s)
}

// LineAt is the offset of the window's line for a rank.
func LineAt(rank int) int { return rank * LineBytes }

// SlotRowsAt is the offset of a source's slot rows.
func (l *Layout) SlotRowsAt(area, source int) int {
	return l.Area[area].SlotRows + 4*source*l.MaxTokens*l.TopK
}

// PartialsAt is the offset of a source's partial sums.
func (l *Layout) PartialsAt(area, source int) int {
	return l.Area[area].Partials + source*l.MaxTokens*l.OutBytes
}

// RowAt is the offset of a token's row within an outbox.
func (l *Layout) RowAt(token int) int { return l.RowsAt + token*l.RowStride }

// ScaleAt is the offset of a received row's first scale within the scales.
func (l *Layout) ScaleAt(row int) int {
	return row/l.SlabRows*l.ScaleSlabStride + row%l.SlabRows*l.ScaleRowStride
}

// WindowView is what a reader that maps this window sees.
func (l *Layout) WindowView(reader int) View {
	v := View{Line: LineAt(reader), ReturnRows: l.Capacity, Indexed: !l.Local}
	for a := range l.Areas {
		v.Outbox[a], v.Returns[a], v.SlotRows[a] = l.Area[a].Outbox, l.Area[a].Out, l.SlotRowsAt(a, reader)
		if l.Local {
			v.Returns[a], v.ReturnRows = l.PartialsAt(a, reader), l.MaxTokens
		}
	}
	return v
}

// InboxView is what the holder of an inbox sees.
func (l *Layout) InboxView() *View { return &l.inbox }
