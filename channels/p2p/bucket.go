package p2p

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math/bits"
	"unicode/utf8"

	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/mesh"
)

// A bucket describes itself, so no rank holds a list of the tensors. Its head has the bucket size and
// whether it is the last; then comes each piece's label, as JSON after its length, and the piece's bytes.
// Each of these starts at a multiple of alignment.
const (
	alignment   = 64
	bucketHead  = alignment
	lengthBytes = 4
)

func align(n int) int { return (n + alignment - 1) / alignment * alignment }

// label says what a piece is. Its numbers are in hexadecimal of fixed width, so that its length is known
// before the piece's is.
type label struct {
	Name, DType string
	Shape       []int
	Range       string // size, offset and bytes
}

const rangeFormat = "%012x %012x %012x"

func (t Tensor) label(size, offset, bytes int) []byte {
	return mesh.Encode(label{t.Name, t.DType, t.Shape, fmt.Sprintf(rangeFormat, size, offset, bytes)})
}

// measure returns the bytes that a tensor's type and shape call for.
func (t Tensor) measure(bucketBytes int) (int, error) {
	element, known := dtype.Parse(t.DType)
	if !known {
		return 0, badInput("DType %q is unknown: use a safetensors name, such as BF16", t.DType)
	}
	size := uint64(element.Size())
	for _, n := range t.Shape {
		var high uint64
		if high, size = bits.Mul64(size, uint64(n)); n < 0 || high != 0 || size > maxBytes {
			return 0, badInput("shape %v is negative or too large", t.Shape)
		}
	}
	switch need := bucketHead + align(lengthBytes+len(t.label(0, 0, 0))) + alignment; {
	case !utf8.ValidString(t.Name):
		return 0, badInput("its name is not UTF-8")
	case need > bucketBytes:
		return 0, badInput("its name and shape need a bucket of %d bytes but BucketBytes is %d", need, bucketBytes)
	case t.Data.err != nil:
		return 0, t.Data.err
	case t.Reader != nil && t.Data.size > 0:
		return 0, badInput("both Data and Reader are set: give one")
	case t.Reader == nil && t.Data.size != int(size):
		return 0, badInput("%s %v takes %d bytes but Data has %d", t.DType, t.Shape, size, t.Data.size)
	}
	return int(size), nil
}

// packer fills one bucket after another.
type packer struct {
	endpoint *Endpoint
	tensors  []Tensor // that are not wholly packed
	sizes    []int
	offset   int // in the first of them
}

func newPacker(e *Endpoint, tensors []Tensor, bucketBytes int) (*packer, error) {
	p := &packer{endpoint: e, tensors: tensors}
	for _, t := range tensors {
		size, err := t.measure(bucketBytes)
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		p.sizes = append(p.sizes, size)
	}
	return p, nil
}

// pack returns how much of the bucket it has used.
func (p *packer) pack(bucket []byte) (used int, last bool, err error) {
	room := len(bucket) / alignment * alignment
	for used = bucketHead; len(p.tensors) > 0; {
		t, size := p.tensors[0], p.sizes[0]
		start := used + align(lengthBytes+len(t.label(0, 0, 0)))
		if start >= room {
			break
		}
		n := min(size-p.offset, room-start)
		text := t.label(size, p.offset, n)
		binary.LittleEndian.PutUint32(bucket[used:], uint32(len(text)))
		copy(bucket[used+lengthBytes:], text)
		if t.Reader == nil {
			err = p.endpoint.copyBuffer(Host(bucket[start:][:n]), t.Data.Slice(p.offset, n))
		} else {
			_, err = io.ReadFull(io.NewSectionReader(t.Reader, int64(p.offset), int64(n)), bucket[start:][:n])
		}
		if err != nil {
			return 0, false, fmt.Errorf("reading tensor %q: %w", t.Name, err)
		}
		if used, p.offset = start+align(n), p.offset+n; p.offset == size {
			p.tensors, p.sizes, p.offset = p.tensors[1:], p.sizes[1:], 0
		}
	}
	last = len(p.tensors) == 0
	binary.LittleEndian.PutUint64(bucket, uint64(len(bucket)))
	bucket[8] = byte(bit(last))
	return used, last, nil
}

var errBadBucket = mesh.Explain(mesh.ErrMismatch, "a bucket cannot be read")

func readBucketHead(bucket []byte) (bucketBytes int, last bool, err error) {
	if len(bucket) < bucketHead {
		return 0, false, errBadBucket
	}
	return int(binary.LittleEndian.Uint64(bucket)), bucket[8] == 1, nil
}

// unpack gives each piece of a bucket to take.
func (e *Endpoint) unpack(bucket []byte, take func(Piece) error) error {
	for rest := bucket[bucketHead:]; len(rest) > 0; {
		if len(rest) < alignment {
			return errBadBucket
		}
		length := int(binary.LittleEndian.Uint32(rest))
		start := align(lengthBytes + length)
		var l label
		if start > len(rest) || json.Unmarshal(rest[lengthBytes:][:length], &l) != nil {
			return errBadBucket
		}
		piece, n := Piece{Name: l.Name, DType: l.DType, Shape: l.Shape, endpoint: e}, 0
		_, err := fmt.Sscanf(l.Range, rangeFormat, &piece.TensorBytes, &piece.Offset, &n)
		if err != nil || checkRange(piece.Offset, n, piece.TensorBytes) != nil || start+align(n) > len(rest) {
			return errBadBucket
		}
		piece.Data, rest = rest[start:][:n:n], rest[start+align(n):]
		if err := take(piece); err != nil {
			return fmt.Errorf("tensor %q: %w", piece.Name, err)
		}
	}
	return nil
}

// copyBuffer copies between two buffers of one size on this rank, a chunk at a time.
func (e *Endpoint) copyBuffer(to, from Buffer) error {
	for done := 0; done == 0 || done < from.size; done += chunkBytes {
		n := min(chunkBytes, from.size-done)
		if err := e.copyChunk(to.Slice(done, n), from.Slice(done, n)); err != nil {
			return err
		}
	}
	return nil
}

func (e *Endpoint) copyChunk(to, from Buffer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing {
		return errClosed
	}
	t, err := e.resolve(to)
	if err != nil {
		return err
	}
	f, err := e.resolve(from)
	if err != nil {
		return err
	}
	return e.copy(extents{}.add(t), extents{}.add(f))
}
