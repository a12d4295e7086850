package ucx

/*
#cgo pkg-config: ucx
#cgo LDFLAGS: -ldl
#include "binding.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"unsafe"
)

// messageBytes is the payload of a full message. With its head it fits one TCP segment of UCX's.
const (
	messageBytes = 252 << 10
	segmentSize  = "256K"
)

func statusError(status C.ucs_status_t) error {
	if status == C.UCS_OK {
		return nil
	}
	return errors.New(strings.ToLower(C.GoString(C.ucs_status_string(status))))
}

func takeText(text *C.char) string {
	defer C.free(unsafe.Pointer(text))
	return C.GoString(text)
}

func version() string { return C.GoString(C.ucp_get_version_string()) }

func versionAtLeast(major, minor int) bool {
	var ourMajor, ourMinor, release C.uint
	C.ucp_get_version(&ourMajor, &ourMinor, &release)
	return cmp.Or(cmp.Compare(int(ourMajor), major), cmp.Compare(int(ourMinor), minor)) >= 0
}

func openContext(changes map[string]string) (C.ucp_context_h, error) {
	catchLog()
	defer ourCalls()()
	C.epm_count_context(1)
	context, err := newContext(changes)
	if err != nil {
		C.epm_count_context(-1)
	}
	return context, err
}

func closeContext(context C.ucp_context_h) {
	defer ourCalls()()
	C.ucp_cleanup(context)
	C.epm_count_context(-1)
}

func newContext(changes map[string]string) (context C.ucp_context_h, err error) {
	var config *C.ucp_config_t
	if err := statusError(C.ucp_config_read(nil, nil, &config)); err != nil {
		return nil, fmt.Errorf("reading the UCX_ variables of the environment: %w", err)
	}
	defer C.ucp_config_release(config)
	for key, value := range changes {
		k, v := C.CString(key), C.CString(value)
		status := C.ucp_config_modify(config, k, v)
		C.free(unsafe.Pointer(k))
		C.free(unsafe.Pointer(v))
		// Each version refuses the other's spelling of a transport's keys.
		if status != C.UCS_OK && (key == "TLS" || key == "NET_DEVICES") {
			return nil, fmt.Errorf("setting %s to %q: %w", key, value, statusError(status))
		}
	}
	if err := statusError(C.epm_open_context(config, &context)); err != nil {
		return nil, fmt.Errorf("UCX cannot start with transports %q on devices %q: %w",
			cmp.Or(changes["TLS"], os.Getenv("UCX_TLS"), "all"), cmp.Or(changes["NET_DEVICES"], "all"), err)
	}
	return context, nil
}

var resourcePattern = regexp.MustCompile(`(?m)resource .* (\w+/\S+)$`)

// resources lists a context's transports as name/device.
func resources(context C.ucp_context_h) []string {
	var found []string
	for _, match := range resourcePattern.FindAllStringSubmatch(takeText(C.epm_print_context(context)), -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return found
}

// Info describes the UCX that the program runs with.
type Info struct {
	Version    string
	Transports []string // each as name/device: "tcp/eth0"
	CUDA       bool     // whether it can move GPU memory
}

// Describe asks UCX what it finds on this machine. It opens no connection.
func Describe() (Info, error) {
	context, err := openContext(nil)
	if err != nil {
		return Info{Version: version()}, fmt.Errorf("ucx: %w", err)
	}
	defer closeContext(context)
	return Info{Version: version(), Transports: resources(context), CUDA: C.epm_has_cuda(context) != 0}, nil
}
