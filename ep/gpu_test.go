//go:build cgo

package ep_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func TestStatusReportsACountThatAKernelRefused(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		for count, want := range map[int32]string{5: "ValidTokens is 5 but the batch has 4 rows", -1: "ValidTokens is -1"} {
			l := c.layerOf(0, 3) // the step goes on with no tokens
			l.inputs[0].spare = 4
			c.each(func(r *rank) {
				f := r.newFlight(l)
				if r.number == 1 {
					require.NoError(r, f.do(wholeStep...))
					return
				}
				r.write(f.batch.ValidTokens, bytesOf([]int32{count}))
				require.NoError(r, f.do(sendDispatch, receiveDispatch))
				err := r.outcome(f.combine())
				require.ErrorIs(r, err, ep.ErrBadInput)
				require.ErrorContains(r, err, want)
				require.NoError(r, r.group.Status(), "it reports each thing once")
				f.checkResult(nil)
			})
		}
	})
}

func TestStatusReportsAPeerThatTimedOutAndWaitsForNothing(t *testing.T) {
	onBackends(t, mainGPUs, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		c.rounds(1)
		l := c.layer()
		l.troubled = true
		c.on([]int{0}, func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.do(sendDispatch))
			require.NoError(r, f.step.Receive(r.ctx))
			require.NoError(r, r.group.Status(), "the kernel is still waiting")
			_, err := r.group.Stats()
			require.NoError(r, err)

			c.setTimeout(100 * time.Millisecond)
			f.runExperts()
			r.requireLoss(f.do(receiveCombine), channels.ErrTimeout, 1)
			require.Equal(r, []int{0}, r.group.Active())
		})
	})
}

func TestAGPURefusesMemoryThatIsNotItsOwn(t *testing.T) {
	onBackends(t, []string{"device/inproc", "several/inproc"}, func(t *testing.T, b backend) {
		c := start(t, b, small, 2)
		r, l := c.ranks[0], c.layer()
		wrong := map[string]ep.Tensor{
			"Tokens is in host memory but the group is on GPU 0": ep.Host(ep.BF16, l.inputs[0].x, 6, 24),
			"which is no GPU's memory":                           ep.OnDevice(ep.BF16, 4096, 6, 24),
			"takes 288 bytes but its allocation ends after 16":   ep.OnDevice(ep.BF16, r.ring+uintptr(r.size-16), 6, 24),
		}
		if len(b.devices) > 1 {
			wrong["Tokens is on GPU 1 but the group is on GPU 0"] = ep.OnDevice(ep.BF16, c.ranks[1].ring, 6, 24)
		}
		c.on([]int{0}, func(r *rank) {
			batch := r.newFlight(l).batch
			for want, tokens := range wrong {
				batch.Tokens = tokens
				r.requireRefusal(batch, want)
			}
		})
		c.rounds(1)
	})
}

func TestCallsFromAnyThreadLeaveItsContextAsItWas(t *testing.T) {
	onBackends(t, []string{"device/inproc", "several/"}, func(t *testing.T, b backend) {
		driver, err := launcher.Load(internalKey)
		require.NoError(t, err)
		last, err := driver.Open(driver.Count() - 1)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, last.Close()) })

		c := newCluster(t, b, small, 3)
		c.members = sequence(3)
		c.add(c.members...)
		phase := func(current uintptr, act func(*rank)) {
			c.each(func(r *rank) {
				runtime.LockOSThread() // the thread ends with the goroutine, so every phase has new ones
				require.NoError(r, driver.SetCurrent(current))
				act(r)
				after, err := driver.Current()
				require.NoError(r, err)
				require.Equal(r, current, after)
			})
		}
		phase(last.Handle(), func(r *rank) { require.NoError(r, r.join(c.members)) })
		flights, l := make([]*flight, 3), c.layer()
		phase(0, func(r *rank) { flights[r.number] = r.newFlight(l) })
		for i, h := range wholeStep {
			phase([]uintptr{last.Handle(), 0}[i%2], func(r *rank) { require.NoError(r, flights[r.number].do(h)) })
		}
		phase(last.Handle(), func(r *rank) { require.NoError(r, r.mesh.Close()) })
	})
}
