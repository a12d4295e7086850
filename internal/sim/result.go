//go:build cudasim

package sim

import "C"

import "sync"

// A result is a CUresult.
type result uint32

const (
	success                  result = 0
	errInvalidValue          result = 1
	errOutOfMemory           result = 2
	errNotInitialized        result = 3
	errNoDevice              result = 100
	errInvalidDevice         result = 101
	errInvalidImage          result = 200
	errInvalidContext        result = 201
	errNoBinaryForGPU        result = 209
	errPeerAccessUnsupported result = 217
	errInvalidPTX            result = 218
	errOperatingSystem       result = 304
	errInvalidHandle         result = 400
	errIllegalState          result = 401
	errNotFound              result = 500
	errNotReady              result = 600
	errIllegalAddress        result = 700
	errLaunchTimeout         result = 702
	errPeerAlreadyEnabled    result = 704
	errContextIsDestroyed    result = 709
	errAlreadyRegistered     result = 712
	errNotRegistered         result = 713
	errMisalignedAddress     result = 716
	errLaunchFailed          result = 719
	errNotPermitted          result = 800
	errNotSupported          result = 801
	errCaptureUnsupported    result = 900
	errCaptureInvalidated    result = 901
	errCaptureMerge          result = 902
	errCaptureUnmatched      result = 903
	errCaptureUnjoined       result = 904
	errCaptureIsolation      result = 905
	errCapturedEvent         result = 907
	errCaptureWrongThread    result = 908
)

var resultNames = map[result]string{
	success:                  "CUDA_SUCCESS",
	errInvalidValue:          "CUDA_ERROR_INVALID_VALUE",
	errOutOfMemory:           "CUDA_ERROR_OUT_OF_MEMORY",
	errNotInitialized:        "CUDA_ERROR_NOT_INITIALIZED",
	errNoDevice:              "CUDA_ERROR_NO_DEVICE",
	errInvalidDevice:         "CUDA_ERROR_INVALID_DEVICE",
	errInvalidImage:          "CUDA_ERROR_INVALID_IMAGE",
	errInvalidContext:        "CUDA_ERROR_INVALID_CONTEXT",
	errNoBinaryForGPU:        "CUDA_ERROR_NO_BINARY_FOR_GPU",
	errPeerAccessUnsupported: "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
	errInvalidPTX:            "CUDA_ERROR_INVALID_PTX",
	errOperatingSystem:       "CUDA_ERROR_OPERATING_SYSTEM",
	errInvalidHandle:         "CUDA_ERROR_INVALID_HANDLE",
	errIllegalState:          "CUDA_ERROR_ILLEGAL_STATE",
	errNotFound:              "CUDA_ERROR_NOT_FOUND",
	errNotReady:              "CUDA_ERROR_NOT_READY",
	errIllegalAddress:        "CUDA_ERROR_ILLEGAL_ADDRESS",
	errLaunchTimeout:         "CUDA_ERROR_LAUNCH_TIMEOUT",
	errPeerAlreadyEnabled:    "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED",
	errContextIsDestroyed:    "CUDA_ERROR_CONTEXT_IS_DESTROYED",
	errAlreadyRegistered:     "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
	errNotRegistered:         "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
	errMisalignedAddress:     "CUDA_ERROR_MISALIGNED_ADDRESS",
	errLaunchFailed:          "CUDA_ERROR_LAUNCH_FAILED",
	errNotPermitted:          "CUDA_ERROR_NOT_PERMITTED",
	errNotSupported:          "CUDA_ERROR_NOT_SUPPORTED",
	errCaptureUnsupported:    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
	errCaptureInvalidated:    "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
	errCaptureMerge:          "CUDA_ERROR_STREAM_CAPTURE_MERGE",
	errCaptureUnmatched:      "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED",
	errCaptureUnjoined:       "CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
	errCaptureIsolation:      "CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
	errCapturedEvent:         "CUDA_ERROR_CAPTURED_EVENT",
	errCaptureWrongThread:    "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
}

var (
	explanations sync.Map // result -> the text of the latest fault or bad image that gave it
	cStrings     sync.Map // string -> *C.char; callers may keep the driver's strings for good
)

// because returns r, and has cuGetErrorString describe it by err from now on.
func (r result) because(err error) result {
	explanations.Store(r, err.Error())
	return r
}

func lastingString(s string) *C.char {
	kept, ok := cStrings.Load(s)
	if !ok {
		kept, _ = cStrings.LoadOrStore(s, C.CString(s))
	}
	return kept.(*C.char)
}

//export cuGetErrorName
func cuGetErrorName(r result, name **C.char) result {
	if resultNames[r] == "" {
		*name = nil
		return errInvalidValue
	}
	*name = lastingString(resultNames[r])
	return success
}

//export cuGetErrorString
func cuGetErrorString(r result, text **C.char) result {
	explanation, _ := explanations.LoadOrStore(r, "")
	*text = lastingString(explanation.(string))
	return success
}
