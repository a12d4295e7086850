package wire

// A rank's window holds the rows that its peers read:
//
//	for each area    the outbox (one row for each token), the partial sums
//	for each area    Out, last because its size alone may differ between ranks
//
// All else is pushed. Each session has an inbox on either side, which only the other side writes:
//
//	a Line           the signals
//	for each area    the dispatch's Header, counts and records; the Reply to our dispatch, and its runs
//
// A peer that cannot map the window is sent copies of its rows, so its inbox goes on:
//
//	for each area    an image of the outbox, the returned rows

// LineBytes is the size of a line: one cache line.
const LineBytes = 64

const sectionAlign = 256

// Row describes the rows of one kind, in bytes.
type Row struct {
	PayloadBytes, ScaleBytes int
	ScalesAt                 int // from the row's start
	Stride                   int
}

// Layout gives every offset and size for a shape, in bytes unless it says otherwise.
type Layout struct {
	Shape

	// The rows in an outbox, those that experts write, and those that a combine brings back.
	Dispatched, Output, Returned Row

	// A record is a token's number, a Target for each slot, and for the local combine a weight for each.
	RecordWords int

	Capacity int // rows of In and Out
	SlabRows int // rows whose scales form one matrix: an expert's if batched, else all

	// The scales of In. Word w of row r lies at
	// r/SlabRows*ScaleSlabStride + r%SlabRows*ScaleRowStride + w*ScaleColumnStride.
	// ScaleWords is 0 if a row's scale bytes make no whole number of words.
	ScaleWords, ScaleRowStride, ScaleColumnStride, ScaleSlabStride int

	Area     [MaxAreas]Area
	OwnInbox int // in the private memory: where a rank pushes to itself
	copies   View

	WindowBytes    int
	InboxBytes     int // for a peer that maps the window
	CopyInboxBytes int // for one that is sent copies
	PoolBytes      int // an inbox for each possible peer, which are allocated together
	PrivateBytes   int
}

// Area is where one step in flight has its data.
type Area struct {
	// In the window.
	Outbox   int
	Partials int // [source][record] rows of the local combine
	Out      int

	// In an inbox.
	Header     int
	SentCounts int // uint32 [local expert]: the source's rows for each
	Records    int // one for each of the source's tokens that has a slot here, in order
	Reply      int
	Runs       int // Run [the peer's local expert], straight after the Reply

	// In the private memory, which no peer reads: first what the caller sees.
	In, Scales, Sources, Counts, Offsets int

	Slots    int // Slot [token][slot] of this rank's batch
	Table    int // uint32 [TableWords]
	SlotRows int // int32 [received record][slot]: the row that each slot became, or -1
}

// View says where a reader finds one rank's rows: in that rank's window, or in the inbox for its copies.
type View struct {
	Outbox     [MaxAreas]int
	Returns    [MaxAreas]int
	ReturnRows int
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
func RoundUp(n, unit int) int { return DivideUp(n, unit) * unit }

// DivideUp returns the quotient, rounded up.
func DivideUp(n, by int) int { return (n + by - 1) / by }

// NewLayout lays out a shape that is within the limits.
func NewLayout(s Shape) *Layout {
	l := &Layout{Shape: s, RecordWords: 1 + s.TopK}
	if s.Local {
		l.RecordWords += s.TopK
	}
	l.describeRows()
	l.sizeIn()
	l.layOutWindow()
	l.layOutInbox()
	l.layOutPrivate()
	return l
}

func (l *Layout) describeRows() {
	l.Output = Row{PayloadBytes: 2 * l.Hidden, ScalesAt: 2 * l.Hidden, Stride: 2 * l.Hidden}
	l.Returned = l.Output

	row := &l.Dispatched
	switch l.Format {
	case Plain:
		row.PayloadBytes = l.Output.PayloadBytes
	case FP8, FP8Pow2:
		row.PayloadBytes, row.ScaleBytes = l.Hidden, 4*DivideUp(l.Hidden, Block)
	case Opaque:
		row.PayloadBytes, row.ScaleBytes = l.OpaqueBytes, l.OpaqueScaleBytes
	}
	row.ScalesAt = RoundUp(row.PayloadBytes, 16)
	row.Stride = RoundUp(row.ScalesAt+row.ScaleBytes, 64)
}

func (l *Layout) sizeIn() {
	tokens, scaleBytes := l.Ranks*l.MaxTokens, l.Dispatched.ScaleBytes
	if l.Batched {
		l.Capacity, l.SlabRows = l.MaxLocal*tokens, tokens
	} else {
		l.Capacity = RoundUp(tokens*min(l.TopK, l.MaxLocal)+l.MaxLocal*(l.Alignment-1), l.Alignment)
		l.SlabRows = l.Capacity
	}

	if scaleBytes%4 == 0 {
		l.ScaleWords = scaleBytes / 4
	}
	if l.Scales == ScaleUE8M0 {
		l.ScaleWords = DivideUp(l.ScaleWords, 4)
	}
	if l.Scales == ScaleRows {
		l.ScaleRowStride, l.ScaleColumnStride = scaleBytes, 4
		l.ScaleSlabStride = l.SlabRows * scaleBytes
	} else {
		l.ScaleRowStride, l.ScaleColumnStride = 4, RoundUp(4*l.SlabRows, 16)
		l.ScaleSlabStride = l.ScaleWords * l.ScaleColumnStride
	}
}

func (l *Layout) layOutWindow() {
	partialRows := 0
	if l.Local {
		partialRows = l.Ranks * l.MaxTokens
	}
	var window Cursor
	for a := range l.Areas {
		l.Area[a].Outbox = window.Take(l.MaxTokens * l.Dispatched.Stride)
		l.Area[a].Partials = window.Take(partialRows * l.Returned.Stride)
	}
	for a := range l.Areas {
		l.Area[a].Out = window.Take(l.Capacity * l.Output.Stride)
	}
	l.WindowBytes = int(window)
}

// layOutInbox leaves room for all experts on one rank, so that every rank's inboxes are alike.
func (l *Layout) layOutInbox() {
	var inbox Cursor
	inbox.Take(LineBytes)
	for a := range l.Areas {
		area := &l.Area[a]
		area.Header = inbox.Take(HeaderBytes + 4*l.Experts)
		area.SentCounts = area.Header + HeaderBytes
		area.Records = inbox.Take(4 * l.MaxTokens * l.RecordWords)
		area.Reply = inbox.Take(ReplyBytes + RunBytes*l.Experts)
		area.Runs = area.Reply + ReplyBytes
	}
	l.InboxBytes, l.PoolBytes = int(inbox), (l.Ranks-1)*int(inbox)

	l.copies.ReturnRows = l.MaxTokens * l.TopK
	if l.Local {
		l.copies.ReturnRows = l.MaxTokens
	}
	for a := range l.Areas {
		l.copies.Outbox[a] = inbox.Take(l.MaxTokens * l.Dispatched.Stride)
		l.copies.Returns[a] = inbox.Take(l.copies.ReturnRows * l.Returned.Stride)
	}
	l.CopyInboxBytes = int(inbox)
}

func (l *Layout) layOutPrivate() {
	var private Cursor
	l.OwnInbox = private.Take(l.InboxBytes)
	for a := range l.Areas {
		area := &l.Area[a]
		area.Counts = private.Take(4 * l.MaxLocal)
		area.Offsets = private.Take(4 * (l.MaxLocal + 1))
		area.Slots = private.Take(SlotBytes * l.MaxTokens * l.TopK)
		area.Table = private.Take(4 * l.TableWords())
		area.SlotRows = private.Take(4 * l.Ranks * l.MaxTokens * l.TopK)
		area.Sources = private.Take(8 * l.Capacity)
		area.Scales = private.Take(l.Capacity / l.SlabRows * l.ScaleSlabStride)
		area.In = private.Take(l.Capacity * l.Dispatched.PayloadBytes)
	}
	l.PrivateBytes = int(private)
}

// TableWords is the size of the table in which a receiver adds up its sources' counts. It has a column for
// each local expert, and a row for each source and two more. One word follows.
func (l *Layout) TableWords() int { return (l.Ranks+2)*l.MaxLocal + 1 }

// WithMaxLocal returns the layout of a peer that differs only in how many experts it can hold.
func (l *Layout) WithMaxLocal(experts int) *Layout {
	s := l.Shape
	s.MaxLocal = experts
	return NewLayout(s)
}

// RecordAt is the offset of a record in an inbox.
func (l *Layout) RecordAt(area, record int) int { return l.Area[area].Records + 4*record*l.RecordWords }

// PartialsAt is the offset of a source's partial sums.
func (l *Layout) PartialsAt(area, source int) int {
	return l.Area[area].Partials + source*l.MaxTokens*l.Returned.Stride
}

// ScaleAt is the offset of a received row's first scale within the scales.
func (l *Layout) ScaleAt(row int) int {
	return row/l.SlabRows*l.ScaleSlabStride + row%l.SlabRows*l.ScaleRowStride
}

// WindowView is what a reader that maps this window sees.
func (l *Layout) WindowView(reader int) View {
	v := View{ReturnRows: l.Capacity}
	for a := range l.Areas {
		v.Outbox[a], v.Returns[a] = l.Area[a].Outbox, l.Area[a].Out
		if l.Local {
			v.Returns[a], v.ReturnRows = l.PartialsAt(a, reader), l.MaxTokens
		}
	}
	return v
}

// CopyView is what a reader that is sent copies sees in its inbox.
func (l *Layout) CopyView() *View { return &l.copies }
