package reference

import (
	"encoding/binary"
	"fmt"

	"github.com/epmesh/epmesh/internal/dtype"
)

// A Wire is the form in which tokens are dispatched.
type Wire int

// The wire forms.
const (
	Plain   Wire = iota // the row as it is
	FP8                 // E4M3 codes and float32 scales
	FP8Pow2             // the same, with scales that are powers of two
)

// A Layer is the tokens of all ranks, rank after rank, with their routing and stand-in experts.
type Layer struct {
	Hidden, TopK int
	Element      dtype.Type // of X, Addend, the experts' outputs and the result
	Wire         Wire
	CombineFP8   bool // as in a Combine

	X       []uint16  // [tokens, Hidden]
	IDs     []int64   // [tokens, TopK]; -1 is an empty slot
	Weights []float32 // [tokens, TopK]
	Gains   []float32 // [experts]
	Addend  []uint16  // [tokens, Hidden], or nil
	Owners  []int     // [experts]: each expert's rank, for the local combine; nil selects the exact one
}

// A Result is what a layer's experts receive, expert after expert and without padding, and what its tokens get back.
type Result struct {
	Combined  []uint16  // [tokens, Hidden]
	RecvCount []int32   // [experts]
	RecvX     []byte    // [rows, Hidden]: codes, or little-endian elements on the Plain wire
	RecvScale []float32 // [rows, blocks]; nil on the Plain wire
	RecvToken []int32   // [rows]: each row's position in X
}

// Combined returns Replay's Combined alone, without the memory that the received rows take.
func (l Layer) Combined() ([]uint16, error) {
	if err := l.check(); err != nil {
		return nil, err
	}
	combine := Combine{Element: l.Element, Local: l.Owners != nil, FP8: l.CombineFP8}
	combined, outputs := make([]uint16, len(l.X)), make([]uint16, l.TopK*l.Hidden)
	values, slots := make([]float32, l.Hidden), make([]Slot, l.TopK)
	for token := range l.tokens() {
		if l.Wire == Plain {
			Widen(values, l.row(l.X, token), l.Element)
		} else {
			codes, scales := l.dispatched(token)
			Dequantize(values, codes, scales)
		}
		clear(slots)
		for k, id := range l.IDs[token*l.TopK:][:l.TopK] {
			if id < 0 {
				continue
			}
			slots[k] = Slot{Output: l.row(outputs, k), Weight: l.Weights[token*l.TopK+k]}
			if l.Owners != nil {
				slots[k].Rank = l.Owners[id]
			}
			Expert(slots[k].Output, values, l.Gains[id], l.Element)
		}
		var addend []uint16
		if l.Addend != nil {
			addend = l.row(l.Addend, token)
		}
		combine.Sum(l.row(combined, token), slots, addend)
	}
	return combined, nil
}

// Replay dispatches the tokens, runs the stand-in experts and combines their outputs.
func (l Layer) Replay() (Result, error) {
	combined, err := l.Combined()
	if err != nil {
		return Result{}, err
	}
	result := Result{Combined: combined, RecvCount: make([]int32, len(l.Gains))}
	tokensOf := make([][]int32, len(l.Gains))
	for slot, id := range l.IDs {
		if id < 0 {
			continue
		}
		// A token that names an expert again is not delivered again.
		if token, have := int32(slot/l.TopK), tokensOf[id]; len(have) == 0 || have[len(have)-1] != token {
			tokensOf[id] = append(have, token)
		}
	}
	for expert, tokens := range tokensOf {
		result.RecvCount[expert] = int32(len(tokens))
		result.RecvToken = append(result.RecvToken, tokens...)
	}

	rows, scales := make([][]byte, l.tokens()), make([][]float32, l.tokens())
	for token := range rows {
		rows[token], scales[token] = l.dispatched(token)
	}
	if len(rows) > 0 {
		result.RecvX = make([]byte, 0, len(result.RecvToken)*len(rows[0]))
	}
	for _, token := range result.RecvToken {
		result.RecvX = append(result.RecvX, rows[token]...)
		result.RecvScale = append(result.RecvScale, scales[token]...)
	}
	return result, nil
}

func (l Layer) tokens() int { return len(l.X) / l.Hidden }

func (l Layer) row(rows []uint16, i int) []uint16 { return rows[i*l.Hidden:][:l.Hidden] }

// dispatched returns a token as its experts receive it.
func (l Layer) dispatched(token int) (data []byte, scales []float32) {
	if l.Wire == Plain {
		data = make([]byte, 2*l.Hidden)
		for i, bits := range l.row(l.X, token) {
			binary.LittleEndian.PutUint16(data[2*i:], bits)
		}
		return data, nil
	}
	data, scales = make([]byte, l.Hidden), make([]float32, Blocks(l.Hidden))
	Quantize(data, scales, l.row(l.X, token), l.Element, l.Wire == FP8Pow2)
	return data, scales
}

func (l Layer) check() error {
	if l.Hidden < 1 || l.TopK < 1 {
		return fmt.Errorf("reference: Hidden is %d and TopK is %d, but both must be at least 1", l.Hidden, l.TopK)
	}
	for _, field := range []struct {
		name       string
		given      bool
		have, want int
	}{
		{"X", true, len(l.X), l.tokens() * l.Hidden},
		{"IDs", true, len(l.IDs), l.tokens() * l.TopK},
		{"Weights", true, len(l.Weights), l.tokens() * l.TopK},
		{"Addend", l.Addend != nil, len(l.Addend), len(l.X)},
		{"Owners", l.Owners != nil, len(l.Owners), len(l.Gains)},
	} {
		if field.given && field.have != field.want {
			return fmt.Errorf("reference: %s has %d elements but the layer needs %d", field.name, field.have, field.want)
		}
	}
	for slot, id := range l.IDs {
		if id < -1 || id >= int64(len(l.Gains)) {
			return fmt.Errorf("reference: token %d, slot %d: expert %d is outside 0..%d (use -1 for none)",
				slot/l.TopK, slot%l.TopK, id, len(l.Gains)-1)
		}
	}
	return nil
}
