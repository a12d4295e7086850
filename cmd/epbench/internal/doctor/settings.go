package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// harmful lists the variables of UCX that do harm: with one of the values, or if there are none, with any.
var harmful = []struct {
	name   string
	values []string
	harm   string
}{
	{"UCX_ALLOC_PRIO", nil, "windows may then be slow to open, or impossible to share"},
	{"UCX_TCP_TX_SEG_SIZE", nil, "TCP is several times slower if a message does not fit one segment"},
	{"UCX_TCP_RX_SEG_SIZE", nil, "TCP is several times slower if a message does not fit one segment"},
	{"UCX_ZCOPY_THRESH", nil, "rows may then be copied once more before they are sent, and may not be sent from GPU memory"},
	{"UCX_KEEPALIVE_INTERVAL", nil, "with an RDMA NIC, UCX 1.13 then aborts if a peer does not answer its wire-up"},
	{"UCX_RNDV_THRESH", nil, "it decides which lanes UCX opens, and so whether its puts are native"},
	{"UCX_MM_ERROR_HANDLING", []string{"y", "yes", "on", "1"}, "a peer that is killed on a shared-memory lane can jam the worker for the others"},
	{"UCX_LOG_LEVEL", []string{"trace", "req", "data", "async", "func", "poll"}, "a UCX that was built with tracing then logs on the path of every step"},
}

// networkDevices returns the interfaces and the RDMA ports on which UCX has a transport.
func (f *Facts) networkDevices() (devices []string) {
	for _, name := range f.UCX.Transports {
		if lane, device, _ := strings.Cut(name, "/"); lane == "tcp" || strings.Contains(device, ":") {
			devices = append(devices, device)
		}
	}
	return distinct(devices)
}

// isList reports whether a choice of network devices names those to use, rather than all or those to leave out.
func isList(choice string) bool {
	return choice != "" && !strings.HasPrefix(choice, "^") && !slices.Contains(strings.Split(choice, ","), "all")
}

// isNamed also takes an RDMA device's name for all its ports.
func isNamed(device, name string) bool { return device == name || strings.HasPrefix(device, name+":") }

func checkUCXSettings(_ *evidence, f *Facts) (found findings) {
	if f.UCXError != "" {
		return failure("correct or unset the UCX_ variables; ucx_info -d lists the transports and devices", "%s", f.UCXError)
	}
	if f.Plan.mayMap() && !f.hasLane("sysv/", "posix/") {
		found = found.add(Warning, "unset UCX_TLS, or add sysv and posix to it",
			"UCX has no shared-memory transport with UCX_TLS=%s, so ranks on one host cannot map each other's host memory", f.Variables["UCX_TLS"])
	}
	devices := cmp.Or(f.Plan.NetDevices, f.Variables["UCX_NET_DEVICES"])
	// UCX lists only the devices that its variable names, so it cannot vouch for a flag that overrides that.
	if listed := f.Plan.NetDevices == "" || f.Variables["UCX_NET_DEVICES"] == ""; listed && isList(devices) {
		for name := range strings.SplitSeq(devices, ",") {
			if !slices.ContainsFunc(f.networkDevices(), func(device string) bool { return isNamed(device, name) }) {
				found = found.add(Warning, "correct --net-devices or UCX_NET_DEVICES; epbench info lists the devices",
					"UCX has no transport on the network device %q", name)
			}
		}
	}
	for _, h := range harmful {
		if value, set := f.Variables[h.name]; set && (h.values == nil || slices.Contains(h.values, strings.ToLower(value))) {
			found = found.add(Warning, "unset "+h.name+", unless you have seen that it helps", "%s is %s: %s", h.name, value, h.harm)
		}
	}
	return found.orPassed("UCX %s starts, and no variable is set that is known to do harm", f.UCX.Version)
}

// perRank are the variables that ranks have good reason to differ in.
var perRank = []string{"UCX_NET_DEVICES", "UCX_LOG_FILE", "UCX_LOG_LEVEL"}

// settings returns what should be the same on every rank, by name.
func (f *Facts) settings() map[string]string {
	all := map[string]string{"epbench's version": f.Version, "UCX's version": f.UCX.Version, "the GPU driver": f.GPU.Driver, "the device": f.Plan.Device}
	maps.Copy(all, f.Variables)
	maps.DeleteFunc(all, func(name, _ string) bool { return slices.Contains(perRank, name) })
	return all
}

// checkAlike names the ranks that lack the most common value of a setting.
func checkAlike(e *evidence) (found findings) {
	if !e.complete() || len(e.Ranks) == 1 {
		return unchecked("there is no other rank to compare with")
	}
	settings, names := make([]map[string]string, len(e.Ranks)), map[string]string{}
	for rank := range e.Ranks {
		settings[rank] = e.Ranks[rank].settings()
		maps.Copy(names, settings[rank])
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		var values []string
		ranks := map[string][]int{}
		for rank := range settings {
			value := cmp.Or(settings[rank][name], "absent")
			if ranks[value] = append(ranks[value], rank); len(ranks[value]) == 1 {
				values = append(values, value)
			}
		}
		if len(values) == 1 {
			continue
		}
		slices.SortStableFunc(values, func(a, b string) int { return len(ranks[b]) - len(ranks[a]) })
		var odd []int
		for i, value := range values {
			if values[i] = fmt.Sprintf("%s on %s", value, NameRanks(ranks[value])); i > 0 {
				odd = append(odd, ranks[value]...)
			}
		}
		found = found.add(Warning, "give every rank the same software and environment; mpirun passes a variable on only with -x",
			"%s differs: %s", name, Some(values)).about(odd...)
	}
	return found.orPassed("the versions, the device and the UCX_ variables are the same on all ranks")
}
