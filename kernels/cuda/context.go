package cuda

import (
	"runtime"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// Enter also relaxes the thread's capture mode, or the transport's calls could ruin another thread's capture.
// These calls fail only in a broken process, and then the transport's own fail too and are reported.
func (e *engine) Enter() link.SavedContext {
	runtime.LockOSThread()
	driver := e.context.Driver()
	context, _ := driver.Current()
	mode, _ := driver.ExchangeCaptureMode(launcher.CaptureRelaxed)
	_ = driver.SetCurrent(e.context.Handle())
	return link.SavedContext{Context: context, CaptureMode: uint32(mode)}
}

func (e *engine) Leave(v link.SavedContext) {
	driver := e.context.Driver()
	_ = driver.SetCurrent(v.Context)
	_, _ = driver.ExchangeCaptureMode(launcher.CaptureMode(v.CaptureMode))
	runtime.UnlockOSThread()
}
