package wire

import (
	"cmp"
	"math"
)

// A rank's window holds the rows that its peers read:
//
//	for each area    the outbox (one row for each token); the returned rows, unless those are Out
//	for each area    Out
//	the probe        of self-tests
//
// All else is pushed. Each session has an inbox on either side, which only the other side writes:
//
//	three Lines      the signals, and two for a proxy
//	for each area    the dispatch's Header, counts and records; the Reply to our dispatch, its runs, and gradients
//
// A peer that cannot map the window is sent copies of its rows, so its inbox goes on. The head, which is always in
// host memory, ends after the first probe, and the rest may be on a GPU:
//
//	two probes       where those of a self-test land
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
	Variant Variant // of the call that this layout is for
	Hash    uint64  // of all in it that ranks must agree on

	// The rows in an outbox, those that experts write, and those that a combine brings back.
	Dispatched, Output, Returned Row

	// A record is a token's number, a Target for each slot, and in the local combine or along routes a weight for each.
	RecordWords int
	// MostRecords bounds the tokens of one dispatch or chunk.
	MostRecords int

	Capacity int // rows of In and Out
	SlabRows int // rows whose scales form one matrix: an expert's if batched, else all

	// The scales of In. Word w of row r lies at
	// r/SlabRows*ScaleSlabStride + r%SlabRows*ScaleRowStride + w*ScaleColumnStride.
	// ScaleWords is 0 if a row's scale bytes make no whole number of words.
	ScaleWords, ScaleRowStride, ScaleColumnStride, ScaleSlabStride int

	Area   [MaxAreas]Area
	Routes RoutesLayout

	// In the private memory: where a rank pushes to itself, and routes that hold nothing.
	OwnInbox, NoRoutes int
	// ShareBytes is one source's part of the returned rows, where those are numbered by record.
	ShareBytes  int
	scalesBytes int // that In's scales have room for
	copies      View

	// The probe in the window, and where it is put in an inbox for copies.
	Probe, HostProbe, DeviceProbe int

	WindowBytes    int
	InboxBytes     int // for a peer that maps the window
	CopyInboxBytes int // for one that is sent copies
	HeadBytes      int // the part of that which the host reads too
	PoolBytes      int // an inbox for each possible peer, which are allocated together
	PrivateBytes   int
}

// Area is where one step in flight has its data.
type Area struct {
	// In the window.
	Outbox  int
	Returns int // row for row with Out, or a share for each source
	Out     int

	// In an inbox.
	Header     int
	SentCounts int // uint32 [local expert]: the source's rows for each
	Records    int // one for each of the source's tokens that has a slot here, in order
	Reply      int
	Runs       int // Run [the peer's local expert], straight after the Reply
	Gradients  int // float32 [our record][slot]

	// In the private memory, which no peer reads: first what the caller sees.
	In, Scales, Sources, Counts, Offsets, InExperts, InWeights int

	Slots    int // Slot [token][slot] of this rank's batch
	Table    int // uint32 [TableWords]
	SlotRows int // int32 [received record][slot]: the row that each slot became, or -1
	OwnShare int // with StreamOnly, whose window has none for the rank itself
}

// View says where a reader finds one rank's rows: in that rank's window, or in the inbox for its copies.
type View struct {
	Outbox     [MaxAreas]int
	Returns    [MaxAreas]int
	ReturnRows int
	// A chunk's rows are in a share, RecordRows for each record.
	Share      [MaxAreas]int
	RecordRows int
}

// RoutesLayout is where things lie in kept routes. They start with a RoutesHead.
type RoutesLayout struct {
	Sources         int // RoutesSource [rank]
	Counts, Offsets int
	Runs            int // Run [source][local expert]
	Slots           int // Slot [token][slot]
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
	l := &Layout{Shape: s}
	l.Variant = Variant{
		Hidden: s.Hidden, Format: s.Format, OpaqueBytes: s.OpaqueBytes, OpaqueScaleBytes: s.OpaqueScaleBytes,
		Scales: s.Scales, ReturnFP8: s.ReturnFP8,
	}
	l.describeCall()
	l.layOutWindow()
	l.layOutInbox()
	l.layOutRoutes()
	l.layOutPrivate()
	return l
}

// describeCall works out all that depends on the variant.
func (l *Layout) describeCall() {
	v := &l.Variant
	l.Hidden, l.Format, l.OpaqueBytes, l.OpaqueScaleBytes = v.Hidden, v.Format, v.OpaqueBytes, v.OpaqueScaleBytes
	l.Scales, l.ReturnFP8, l.Hash = v.Scales, v.ReturnFP8, v.hash()
	if l.RecordWords = 1 + l.TopK; l.Local || v.Along != Step {
		l.RecordWords += l.TopK
	}
	if l.MostRecords = l.MaxTokens; v.CountOnly {
		l.MostRecords = cmp.Or(v.MostTokens, l.MaxRoutedTokens())
	}
	l.describeRows()
	l.sizeIn()
}

// padded returns a row that is laid out for 16-byte loads.
func padded(payloadBytes, scaleBytes int) Row {
	scalesAt := RoundUp(payloadBytes, 16)
	return Row{payloadBytes, scaleBytes, scalesAt, RoundUp(scalesAt+scaleBytes, 64)}
}

func (l *Layout) describeRows() {
	l.Output = Row{PayloadBytes: 2 * l.Hidden, ScalesAt: 2 * l.Hidden, Stride: 2 * l.Hidden}
	fp8 := padded(l.Hidden, 4*DivideUp(l.Hidden, Block))
	if l.Returned = l.Output; l.ReturnFP8 {
		l.Returned = fp8
	}
	switch l.Format {
	case Plain:
		l.Dispatched = padded(l.Output.PayloadBytes, 0)
	case FP8, FP8Pow2:
		l.Dispatched = fp8
	case Opaque:
		l.Dispatched = padded(l.OpaqueBytes, l.OpaqueScaleBytes)
	}
}

func (l *Layout) sizeIn() {
	tokens, scaleBytes := l.Ranks*l.MaxTokens, l.Dispatched.ScaleBytes
	switch {
	case l.Variant.SlabRows > 0:
		l.SlabRows = l.Variant.SlabRows
	case l.Batched || l.PerToken:
		l.SlabRows = tokens
	default:
		l.SlabRows = RoundUp(tokens*min(l.TopK, l.MaxLocal)+l.MaxLocal*(l.Alignment-1), l.Alignment)
	}
	if l.Capacity = l.SlabRows; l.Batched {
		l.Capacity *= l.MaxLocal
	}

	l.ScaleWords = 0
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

// heldRows is the rows that the group's own In and Out have.
func (l *Layout) heldRows() int {
	if l.StreamOnly {
		return 0
	}
	return l.Capacity
}

func (l *Layout) layOutWindow() {
	l.ShareBytes = RoundUp(l.MaxTokens*l.RecordRows()*l.Returned.Stride, sectionAlign)
	returnBytes := l.Ranks * l.ShareBytes
	if l.StreamOnly {
		returnBytes -= l.ShareBytes
	} else if !l.Sums() {
		returnBytes = max(returnBytes, l.Capacity*l.Returned.Stride)
	}
	var window Cursor
	for a := range l.Areas {
		area := &l.Area[a]
		area.Outbox, area.Returns = window.Take(l.MaxTokens*l.Dispatched.Stride), window.Take(returnBytes)
		if area.Out = area.Returns; !l.Direct() {
			area.Out = window.Take(l.heldRows() * l.Output.Stride)
		}
	}
	l.Probe = window.Take(ProbeBytes)
	l.WindowBytes = int(window)
}

// layOutInbox leaves room for all experts on one rank, so that every rank's inboxes are alike.
func (l *Layout) layOutInbox() {
	var inbox Cursor
	inbox.Take(AnnouncedAt + LineBytes)
	for a := range l.Areas {
		area := &l.Area[a]
		area.Header = inbox.Take(HeaderBytes + 4*l.Experts)
		area.SentCounts = area.Header + HeaderBytes
		area.Records = inbox.Take(4 * l.MaxTokens * (1 + 2*l.TopK))
		area.Reply = inbox.Take(ReplyBytes + RunBytes*l.Experts)
		area.Runs = area.Reply + ReplyBytes
		area.Gradients = inbox.Take(4 * l.MaxTokens * l.TopK)
	}
	l.InboxBytes, l.PoolBytes = int(inbox), (l.Ranks-1)*int(inbox)

	l.HostProbe, l.DeviceProbe = inbox.Take(ProbeBytes), inbox.Take(ProbeBytes)
	l.HeadBytes = l.DeviceProbe
	l.copies.ReturnRows = l.MaxTokens * l.TopK
	if l.Local {
		l.copies.ReturnRows = l.MaxTokens
	}
	for a := range l.Areas {
		l.copies.Outbox[a] = inbox.Take(l.MaxTokens * l.Dispatched.Stride)
		l.copies.Returns[a] = inbox.Take(l.copies.ReturnRows * l.Returned.Stride)
	}
	l.copies.Share = l.copies.Returns
	l.CopyInboxBytes = int(inbox)
}

func (l *Layout) layOutRoutes() {
	var routes Cursor
	routes.Take(RoutesHeadBytes)
	l.Routes.Sources = routes.Take(RoutesSourceBytes * l.Ranks)
	l.Routes.Counts, l.Routes.Offsets = routes.Take(4*l.MaxLocal), routes.Take(4*l.OffsetCount(l.MaxLocal))
	l.Routes.Runs = routes.Take(RunBytes * l.Ranks * l.MaxLocal)
	l.Routes.Slots = int(routes)
}

// RoutesBytes is the size of the routes of a batch.
func (l *Layout) RoutesBytes(tokens int) int { return l.Routes.Slots + SlotBytes*tokens*l.TopK }

// MaxRoutedTokens is the longest batch for which rows are sure to have 31-bit numbers. It is the same on all ranks.
func (l *Layout) MaxRoutedTokens() int {
	return min(MaxTokens, max(l.MaxTokens, (math.MaxInt32-l.Experts*(l.Alignment-1))/(l.Ranks*l.TopK)))
}

// OffsetCount is the entries of Offsets on a rank with so many experts.
func (l *Layout) OffsetCount(experts int) int {
	if l.PerToken {
		return l.Ranks + 1
	}
	return experts + 1
}

// scalesSize is the bytes of the scales of all of In's rows.
func (l *Layout) scalesSize() int { return l.heldRows() / l.SlabRows * l.ScaleSlabStride }

func (l *Layout) layOutPrivate() {
	fp8 := *l // which a step may choose, in any order of scales
	fp8.Variant.Format, fp8.Variant.Scales = FP8, ScaleColumns
	fp8.describeCall()
	l.scalesBytes = max(l.scalesSize(), fp8.scalesSize())

	rows, tokenRows, ownShare := l.heldRows(), 0, 0
	if l.PerToken {
		tokenRows = rows
	}
	if l.StreamOnly {
		ownShare = l.ShareBytes
	}
	var private Cursor
	l.OwnInbox, l.NoRoutes = private.Take(l.InboxBytes), private.Take(l.Routes.Counts)
	for a := range l.Areas {
		area := &l.Area[a]
		area.Counts = private.Take(4 * l.MaxLocal)
		area.Offsets = private.Take(4 * l.OffsetCount(l.MaxLocal))
		area.Slots = private.Take(SlotBytes * l.MaxTokens * l.TopK)
		area.Table = private.Take(4 * l.TableWords())
		area.SlotRows = private.Take(4 * l.Ranks * l.MaxTokens * l.TopK)
		area.OwnShare = private.Take(ownShare)
		area.InExperts, area.InWeights = private.Take(4*tokenRows*l.TopK), private.Take(4*tokenRows*l.TopK)
		area.Sources = private.Take(8 * rows)
		area.Scales = private.Take(l.scalesBytes)
		area.In = private.Take(rows * l.Dispatched.PayloadBytes)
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

// ShareAt is the offset of a source's share in the owner's window.
func (l *Layout) ShareAt(area, owner, source int) int {
	if l.StreamOnly && source > owner {
		source--
	}
	return l.Area[area].Returns + source*l.ShareBytes
}

// ScaleAt is the offset of a received row's first scale within the scales.
func (l *Layout) ScaleAt(row int) int {
	return row/l.SlabRows*l.ScaleSlabStride + row%l.SlabRows*l.ScaleRowStride
}

// WindowView is what a reader that maps the owner's window sees.
func (l *Layout) WindowView(owner, reader int) View {
	v := View{ReturnRows: l.Capacity, RecordRows: l.RecordRows()}
	for a := range l.Areas {
		v.Outbox[a], v.Returns[a], v.Share[a] = l.Area[a].Outbox, l.Area[a].Returns, l.ShareAt(a, owner, reader)
	}
	if l.Sums() {
		v.Returns, v.ReturnRows = v.Share, l.MaxTokens
	}
	return v
}

// CopyView is what a reader that is sent copies sees in its inbox. It lacks the sender's RecordRows.
func (l *Layout) CopyView() *View { return &l.copies }
