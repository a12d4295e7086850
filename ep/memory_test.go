package ep_test

import (
	"errors"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

// memory is where a rank keeps its tensors. On a GPU that is one block, allocated before any kernel
// waits and handed out in a ring.
type memory struct {
	gpu        gpu
	stream     ep.Stream
	ring       uintptr
	size, next int
}

func (m *memory) open(s opener, bytes int) (err error) {
	if s == nil {
		return nil
	}
	device, err := s()
	if err != nil {
		return err
	}
	m.gpu, m.size = device, bytes
	if m.stream, err = device.NewStream(); err == nil {
		m.ring, err = device.Alloc(bytes)
	}
	return err
}

func (m *memory) close() error {
	if m.gpu == nil {
		return nil
	}
	return errors.Join(m.gpu.Free(m.ring), m.gpu.DestroyStream(m.stream), m.gpu.Close())
}

func (r *rank) synchronize() {
	if r.gpu != nil {
		require.NoError(r, r.gpu.Synchronize(r.stream))
	}
}

// tensor returns a copy of data on the rank's device. It starts skew elements past an aligned address.
func (r *rank) tensor(dtype ep.DType, data []byte, skew int, shape ...int) ep.Tensor {
	skew *= dtype.Size()
	if r.gpu == nil {
		aligned := bytesOf(make([]int64, (skew+len(data))/8+1))
		t := ep.Host(dtype, aligned[skew:][:len(data)], shape...)
		r.write(t, data)
		return t
	}
	room := (skew + len(data) + 256) &^ 255
	require.LessOrEqual(r, room, r.size)
	if r.next+room > r.size {
		r.next = 0
	}
	t := ep.OnDevice(dtype, r.ring+uintptr(r.next+skew), shape...)
	r.next += room
	r.write(t, data)
	return t
}

func (r *rank) write(t ep.Tensor, data []byte) {
	if t.Address() == 0 {
		copy(ep.Data[byte](t), data)
	} else if len(data) > 0 {
		require.NoError(r, r.gpu.Upload(t.Address(), data, r.stream))
	}
}

// read returns a copy of a tensor's bytes.
func (r *rank) read(t ep.Tensor) []byte {
	data := bytesOf(make([]int64, t.ByteSize()/8+1))[:t.ByteSize()]
	if t.Address() == 0 {
		require.Equal(r, len(data), copy(data, ep.Data[byte](t)), "the memory of %v", t)
	} else if len(data) > 0 {
		require.NoError(r, r.gpu.Download(data, t.Address(), r.stream))
	}
	return data
}

func bytesOf[T ep.Scalar](values []T) []byte { return ep.Data[byte](ep.Host(ep.U8, values)) }

func valuesOf[T ep.Scalar](bytes []byte) []T { return ep.Data[T](ep.Host(ep.U8, bytes)) }
