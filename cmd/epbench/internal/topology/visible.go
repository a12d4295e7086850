package topology

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// applyVisibleDevices numbers the GPUs as CUDA will. It takes an index to count in PCI order,
// which CUDA by default does only among cards of one kind; MatchCUDA removes that doubt.
func (t *Topology) applyVisibleDevices(value *string) {
	if value == nil {
		for i := range t.GPUs {
			t.GPUs[i].CUDA = i
		}
		return
	}
	var visible []int
	for entry := range strings.SplitSeq(*value, ",") {
		i := t.named(strings.TrimSpace(entry))
		if i < 0 {
			break
		}
		if slices.Contains(visible, i) {
			t.NoGPU = fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q names GPU %d twice, which CUDA refuses", *value, t.GPUs[i].Index)
			return
		}
		visible = append(visible, i)
	}
	for ordinal, i := range visible {
		t.GPUs[i].CUDA = ordinal
	}
	if strings.HasPrefix(*value, "MIG-") {
		t.NoGPU = fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q names a MIG instance, not a whole GPU", *value)
	} else if len(visible) == 0 {
		t.NoGPU = fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q hides every GPU (there are %d)", *value, len(t.GPUs))
	}
}

// named returns the position of the one GPU that entry names, or -1.
func (t *Topology) named(entry string) int {
	found := -1
	if strings.HasPrefix(entry, "GPU-") {
		for i, gpu := range t.GPUs {
			if strings.HasPrefix(strings.ToLower(gpu.UUID), strings.ToLower(entry)) {
				if found >= 0 {
					return -1
				}
				found = i
			}
		}
		return found
	}
	// Like CUDA, ignore whatever follows the digits.
	entry = strings.TrimPrefix(entry, "+")
	digits := entry[:len(entry)-len(strings.TrimLeft(entry, "0123456789"))]
	if i, err := strconv.Atoi(digits); err == nil && i < len(t.GPUs) {
		found = i
	}
	return found
}

// MatchCUDA replaces what was inferred from CUDA_VISIBLE_DEVICES with what the CUDA driver says:
// the UUID of each device, by ordinal. A device that NVML did not list, such as a MIG instance,
// is added to GPUs with nothing else known about it.
func (t *Topology) MatchCUDA(uuids [][16]byte) {
	for i := range t.GPUs {
		t.GPUs[i].CUDA = -1
	}
	for ordinal, u := range uuids {
		uuid := fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
		i := slices.IndexFunc(t.GPUs, func(gpu GPU) bool { return strings.EqualFold(gpu.UUID, uuid) })
		if i < 0 {
			i = t.addUnlisted(uuid)
		}
		t.GPUs[i].CUDA = ordinal
	}
	if len(uuids) > 0 {
		t.NoGPU = ""
	} else if t.NoGPU == "" {
		t.NoGPU = "the CUDA driver finds no GPU"
	}
}

func (t *Topology) addUnlisted(uuid string) int {
	added := GPU{Index: -1, UUID: uuid, NUMA: -1, CPUs: slices.Clone(t.CPUs)}
	for i := range t.GPUs {
		t.GPUs[i].Links = append(t.GPUs[i].Links, Link{Path: Unknown})
		added.Links = append(added.Links, Link{Path: Unknown})
	}
	added.Links = append(added.Links, Link{Path: Self, Peer: true})
	t.GPUs = append(t.GPUs, added)
	return len(t.GPUs) - 1
}

// Visible returns the GPUs that CUDA can use, by ordinal.
func (t *Topology) Visible() []GPU {
	visible := slices.DeleteFunc(slices.Clone(t.GPUs), func(gpu GPU) bool { return gpu.CUDA < 0 })
	slices.SortFunc(visible, func(a, b GPU) int { return a.CUDA - b.CUDA })
	return visible
}

// ForRank returns the GPU of a rank, counted within this host. Ranks take the visible GPUs in
// turn, and share them if there are too few.
func (t *Topology) ForRank(localRank int) (GPU, error) {
	if localRank < 0 {
		return GPU{}, fmt.Errorf("local rank is %d but must be 0 or more", localRank)
	}
	visible := t.Visible()
	if len(visible) == 0 {
		return GPU{}, fmt.Errorf("no GPU: %s", t.NoGPU)
	}
	return visible[localRank%len(visible)], nil
}
