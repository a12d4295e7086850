package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// kernelWith writes real files, since control groups are told apart by their inodes.
func kernelWith(t *testing.T, files map[string]string) kernelFiles {
	root := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(text+"\n"), 0o600))
	}
	return kernelFiles{os.DirFS(root)}
}

func TestQuotasAreFoundAtEveryLevelOfEitherHierarchy(t *testing.T) {
	found := kernelWith(t, map[string]string{
		"proc/self/cgroup": "0::/job/step/task", "sys/fs/cgroup/job/step/task/cpu.max": "50000 100000",
		"sys/fs/cgroup/job/step/cpu.max": "max 100000", "sys/fs/cgroup/job/cpu.max": "400000 100000",
	}).quotas()
	require.Len(t, found, 2)
	assert.Equal(t, []float64{0.5, 4}, []float64{found[0].Cores, found[1].Cores})
	assert.NotEqual(t, found[0].Group, found[1].Group)

	files := map[string]string{
		"proc/self/cgroup":                   "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
		"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
	}
	found = kernelWith(t, files).quotas()
	require.Len(t, found, 1)
	assert.Equal(t, 1.5, found[0].Cores)
	files["sys/fs/cgroup/cpu/cpu.cfs_quota_us"] = "-1"
	assert.Empty(t, kernelWith(t, files).quotas())
}

func TestGPUDirectIsReadFromTheModulesAndTheKernel(t *testing.T) {
	const open, closed = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.1", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.1"
	for given, want := range map[[2]string]*bool{
		{open, "5.12.0"}: new(true), {open, "6.1.0-9"}: new(true), {open, "5.4.0"}: new(false), {closed, "6.1.0"}: new(false), {"", "6.1.0"}: nil,
	} {
		k := kernelWith(t, map[string]string{"proc/driver/nvidia/version": given[0], "proc/sys/kernel/osrelease": given[1]})
		assert.Equal(t, want, k.hasDMABuf(), given)
		assert.False(t, k.hasPeerMemory())
	}
	assert.True(t, kernelWith(t, map[string]string{"sys/module/nvidia_peermem/version": "570.1"}).hasPeerMemory())
}
