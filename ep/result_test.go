package ep_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// within returns a BF16 tensor that starts so many bytes into another's memory.
func within(t ep.Tensor, offset int, shape ...int) ep.Tensor {
	if t.Address() != 0 {
		return ep.OnDevice(ep.BF16, t.Address()+uintptr(offset), shape...)
	}
	size := ep.OnDevice(ep.BF16, 0, shape...).ByteSize()
	return ep.Host(ep.BF16, ep.Data[byte](t)[offset:][:size], shape...)
}

func TestTensorsThatWouldSpoilRowsAreRefused(t *testing.T) {
	onBackends(t, append([]string{"cpu/inproc"}, mainGPUs...), func(t *testing.T, b backend) {
		config := small
		config.Layout = ep.Batched
		c := start(t, b, config, 2)
		first, second := c.layer(), c.layer()
		for rank := range first.inputs {
			first.inputs[rank].bindOut = true
		}
		c.each(func(r *rank) {
			f, other := r.newFlight(first), r.newFlight(second)
			require.NoError(r, f.do(sendDispatch, receiveDispatch))
			require.NoError(r, other.do(sendDispatch, receiveDispatch))
			like := func(t ep.Tensor, offset int) ep.Tensor { return within(t, offset, small.MaxTokens, small.Hidden) }
			long := r.tensor(ep.BF16, make([]byte, 2*f.y.ByteSize()), 0, 2*small.MaxTokens, small.Hidden)
			for _, refusal := range []struct {
				want string
				err  error
			}{
				{"y overlaps the group's window", f.step.Combine(r.ctx, like(f.step.Out(), 0))},
				{"y overlaps the group's window", f.step.Combine(r.ctx, like(other.step.Out(), 48))},
				{"y overlaps the group's memory", f.step.Combine(r.ctx, like(f.step.In(), 0))},
				{"addend overlaps the group's window", f.step.CombineAdd(r.ctx, f.y, like(f.step.Out(), 2))},
				{"addend overlaps y without being y", f.step.CombineAdd(r.ctx, like(long, 0), like(long, 48))},
				{"y overlaps the outputs that BindOut was given", f.step.Combine(r.ctx, like(f.bound, 0))},
				{"outputs overlaps the group's window", f.step.BindOut(other.step.Out())},
				{"outputs overlaps the group's window", f.step.SetOut(other.step.Out())},
			} {
				require.ErrorIs(r, refusal.err, ep.ErrBadInput, refusal.want)
				require.ErrorContains(r, refusal.err, refusal.want)
			}
			require.ErrorContains(r, f.step.Discard(), "sent and not captured")
			require.NoError(r, f.do(receiveCombine))
			require.NoError(r, other.do(receiveCombine))
		})
	})
}

func TestBoundOutputsAreTakenWithOrWithoutASeparateSend(t *testing.T) {
	onBackends(t, append([]string{"mixed/"}, mainBackends...), func(t *testing.T, b backend) {
		for i, mode := range []ep.CombineMode{ep.Exact, ep.Local, ep.Exact} {
			config := small
			config.Combine = mode
			c := start(t, b, config, []int{2, 2, 1}[i])
			for _, halves := range [][]half{wholeStep, {sendDispatch, receiveDispatch, receiveCombine}} {
				l := c.layer()
				for rank := range l.inputs {
					l.inputs[rank].bindOut, l.inputs[rank].skew = true, rank
				}
				c.each(func(r *rank) { require.NoError(r, r.newFlight(l).do(halves...)) })
			}
			c.close()
		}
	})
}

func TestAStepKeepsItsTensorsWhenTheGroupClosesUnderIt(t *testing.T) {
	onBackends(t, append([]string{"host/shm"}, mainBackends...), func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		layers, flights := [2]*layer{c.layer(), c.layer()}, make([][2]*flight, 2)
		c.each(func(r *rank) {
			for i, l := range layers {
				flights[r.number][i] = r.newFlight(l)
				require.NoError(r, flights[r.number][i].do(sendDispatch, receiveDispatch))
			}
		})
		c.each(func(r *rank) {
			require.NoError(r, r.mesh.Close())
			for i, f := range flights[r.number] {
				f.runExperts() // which reads all that was received, and writes Out
				if r.number == 1 && i == 1 {
					break // a step that never ends does not keep a GPU from closing
				}
				require.ErrorIs(r, f.combine(), channels.ErrClosed)
				require.Zero(r, f.step.Out())
			}
		})
	})
}
