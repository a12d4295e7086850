package launcher

import (
	"errors"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
)

func TestDeclarationsAgreeWithCudaHeader(t *testing.T) {
	include := os.Getenv("CUDA_INCLUDE")
	if include == "" {
		t.Skip("set CUDA_INCLUDE to the directory that holds cuda.h")
	}
	out, err := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-Wall", "-Werror", "-I", include,
		"testdata/abi_check.c").CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestLoadFindsADeviceOrSaysWhyNotInOneLine(t *testing.T) {
	driver, err := Load(device.Key{})
	if err == nil {
		require.Positive(t, driver.Count())
		return
	}
	require.NotContains(t, err.Error(), "\n")
	var refusal *Error
	require.True(t, errors.Is(err, ErrNoDriver) || errors.Is(err, ErrNoDevice) || errors.As(err, &refusal), "%v", err)
}
