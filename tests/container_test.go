package tests

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const brief = "run --device cpu --iters 1 --tokens 2 --hidden 64 --experts 16 --topk 2"

// inContainer starts a shell script with mounts, System V memory and a network of its own, which has only loopback.
// Its /dev/shm has the given size, and $0 is epbench.
func inContainer(t *testing.T, shm, script string, env ...string) *process {
	t.Helper()
	namespaces := args("--mount --ipc --net sh -ec")
	setup := "ip link set lo up; mount -t sysfs sysfs /sys; mount -t tmpfs -o size=" + shm + " shm /dev/shm\n"
	if output, err := exec.Command("unshare", append(namespaces, setup+"ip link add probe type veth")...).CombinedOutput(); err != nil {
		t.Skipf("this needs unshare, ip, veth and CAP_SYS_ADMIN: %v: %s", err, output)
	}
	return start(t, "unshare", append(namespaces, setup+script, epbench(t)), env...)
}

func TestSixteenRanksStartWithDockersSharedMemory(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"auto", "shm", "rma"} {
		result := inContainer(t, "64m", `exec "$0" `+brief+" --ranks 16 --transport "+transport).succeeds()
		assert.Contains(t, result, "15 by "+strings.Replace(transport, "auto", "shm", 1))
	}
}

// A file that is never made cannot be left by a kill, whenever that comes.
func TestRanksMakeNoFileInDevShm(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"auto", ""}, {"shm", ""}, {"rma", ""}, {"auto", "sm,tcp"}} {
		script := `mount -o remount,ro /dev/shm; exec "$0" ` + brief + " --transport " + c[0]
		if c[1] != "" {
			script = "export UCX_TLS=" + c[1] + "; " + script
		}
		p := inContainer(t, "64m", script)
		assert.Contains(t, p.succeeds(), "by "+strings.Replace(c[0], "auto", "shm", 1))
		assert.NotContains(t, p.stderr.String(), "ucx_shm_posix")
	}
}

func TestTooLittleSharedMemoryIsNamedWithTheFigures(t *testing.T) {
	t.Parallel()
	const wide = " --hidden 7168 --tokens 256 --topk 8"
	for _, c := range []struct {
		setup, shm, flags string
		words             []string
	}{
		{"export UCX_TLS=posix,tcp", "6m", "", []string{"17 MiB is needed in /dev/shm", "of 6.0 MiB", "--shm-size"}},
		{"echo 3 >/proc/sys/kernel/shmmni", "1g", "", []string{"8 System V segment(s)", "kernel.shmmni is 3", "sysctl"}},
		{"echo 10 >/proc/sys/kernel/shmall", "1g", " --transport rma", []string{"8.5 MiB of System V", "kernel.shmall is 10 pages"}},
		{"echo 8000000 >/proc/sys/kernel/shmmax", "24m", wide, []string{"kernel.shmmax is 8000000", "in /dev/shm but it has"}},
	} {
		inContainer(t, c.shm, c.setup+`; exec "$0" `+brief+c.flags).fails(1, c.words...)
	}
}

func TestWindowsGoToDevShmWhereSystemVSegmentsAreTooSmall(t *testing.T) {
	t.Parallel()
	script := `echo 8000000 >/proc/sys/kernel/shmmax; exec "$0" ` + brief + " --hidden 7168 --tokens 128"
	assert.Contains(t, inContainer(t, "1g", script).succeeds(), "by shm")
}

func TestRanksRunOnTheDescriptorsThatTheyAskFor(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"--ranks 8", "--ranks 4 --transport tcp --workers 2 --channels 3", "--ranks 4 --transport rma --workers 3"} {
		run := func(limit int) *process {
			return start(t, "sh", []string{"-c", fmt.Sprintf(`ulimit -n %d && exec "$0" %s %s`, limit, brief, flags), epbench(t)})
		}
		refused := run(48)
		refused.fails(1, "file descriptors but the limit is 48", "ulimit -n")
		need, err := strconv.Atoi(regexp.MustCompile(`may take (\d+)`).FindStringSubmatch(refused.stderr.String())[1])
		require.NoError(t, err)
		run(need).succeeds()
	}
}

// twoInterfaces gives a container eth0 and eth1, which lead only to each other.
const twoInterfaces = `ip link add eth0 type veth peer name eth1
ip address add 10.77.0.1/24 dev eth0; ip address add 10.77.1.1/24 dev eth1; ip link set eth0 up; ip link set eth1 up
`

func TestAMistypedDeviceIsRefusedWithThoseThatExist(t *testing.T) {
	t.Parallel()
	store := t.TempDir()
	script := twoInterfaces + `exec "$0" ` + brief + " --net-devices eth0,eht1 --store dir:" + store
	inContainer(t, "64m", script, "RANK=0", "WORLD_SIZE=2").fails(1, `no network device "eht1"`, "has lo, ", " eth1", " eth0")
}

// listening returns the addresses at which anything listens in a process's network, as /proc spells them.
func listening(t *testing.T, pid int) map[string]bool {
	const listen = "0A"
	found := map[string]bool{}
	for _, table := range []string{"tcp", "tcp6"} {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table))
		assert.True(t, err == nil || table == "tcp6", err)
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); fields[3] == listen {
				address, _, _ := strings.Cut(fields[1], ":")
				found[address] = true
			}
		}
	}
	return found
}

func TestNothingListensBeyondLoopbackAndTheNamedDevices(t *testing.T) {
	t.Parallel()
	script := twoInterfaces + `RANK=1 "$0" $FLAGS 2>/dev/null & RANK=0 exec "$0" $FLAGS`
	p := inContainer(t, "64m", script, "WORLD_SIZE=2", "FLAGS="+endless+" --device cpu --net-devices eth1 --store dir:"+t.TempDir())
	p.awaitLog(timing, 1)
	const loopback, eth1 = "0100007F", "01014D0A"
	assert.Equal(t, map[string]bool{loopback: true, eth1: true}, listening(t, p.Process.Pid))
}
