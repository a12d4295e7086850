//go:build linux

package etcd_test

import (
	"context"
	"crypto/tls"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/rendezvous/etcd"
	"github.com/epmesh/epmesh/channels/rendezvous/internal/storetest"
	"github.com/epmesh/epmesh/internal/etcdtest"
)

const (
	testTimeout   = 30 * time.Second
	childVariable = "EPMESH_TEST_ETCD_ENDPOINT"
)

var mine, theirs = []byte("mine"), []byte("theirs")

func TestMain(m *testing.M) {
	if endpoint := os.Getenv(childVariable); endpoint != "" {
		os.Exit(setAndCrash(endpoint))
	}
	m.Run()
}

// setAndCrash sets a key and makes a request that fails, and never closes its store.
func setAndCrash(endpoint string) int {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	defer cancel()
	store, err := etcd.Open(ctx, etcd.Config{Endpoints: []string{endpoint}, LeaseTTL: time.Second})
	if err != nil {
		return 1
	}
	if swapped, _ := store.Swap(ctx, "crashed", nil, theirs); !swapped {
		return 2
	}
	if _, err := store.Swap(ctx, "huge", nil, make([]byte, 8<<20)); err == nil {
		return 3
	}
	return 0
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func start(t *testing.T, options etcdtest.Options) (*etcdtest.Server, etcd.Config) {
	t.Parallel()
	server := etcdtest.Start(t, options)
	return server, etcd.Config{Endpoints: []string{server.Address}, TLS: server.TLS, LeaseTTL: time.Second}
}

func open(t *testing.T, config etcd.Config) *etcd.Store {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	store, err := etcd.Open(ctx, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func admin(t *testing.T, server *etcdtest.Server) *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{server.Address}, Logger: zap.NewNop()})
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func revokeLeaseOf(t *testing.T, client *clientv3.Client, key string) {
	reply, err := client.Get(within(t, testTimeout), "/epmesh/default/"+key)
	require.NoError(t, err)
	require.Len(t, reply.Kvs, 1)
	_, err = client.Revoke(within(t, testTimeout), clientv3.LeaseID(reply.Kvs[0].Lease))
	require.NoError(t, err)
}

func comesToHold(t *testing.T, store rendezvous.Store, key string, want []byte) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		got, err := store.Get(within(t, testTimeout), key)
		assert.NoError(c, err)
		assert.Equal(c, want, got)
	}, testTimeout, 20*time.Millisecond)
}

func TestKeepsTheContract(t *testing.T) {
	_, config := start(t, etcdtest.Options{})
	storetest.Run(t, func(t *testing.T, job string) rendezvous.Store {
		return open(t, etcd.Config{Endpoints: config.Endpoints, Job: job})
	})
}

func TestCloseDeletesOnlyItsOwnKeys(t *testing.T) {
	_, config := start(t, etcdtest.Options{})
	config.LeaseTTL = time.Hour
	a, b := open(t, config), open(t, config)
	storetest.Set(t, a, "kept", nil, mine)
	storetest.Set(t, a, "taken", nil, mine)
	storetest.Set(t, b, "taken", mine, theirs)
	require.NoError(t, a.Close())
	storetest.Holds(t, b, "kept", nil)
	storetest.Holds(t, b, "taken", theirs)
	_, err := a.Get(t.Context(), "taken")
	assert.ErrorContains(t, err, "closed")
}

func TestACrashedProcessLoggedNothingAndItsKeysExpire(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	store := open(t, config)
	storetest.Set(t, store, "alive", nil, mine)
	child := exec.CommandContext(within(t, testTimeout), os.Args[0])
	child.Env = append(os.Environ(), childVariable+"="+server.Address)
	output, err := child.CombinedOutput()
	require.NoError(t, err)
	assert.NotContains(t, string(output), "etcd")
	comesToHold(t, store, "crashed", nil)
	comesToHold(t, store, "alive", mine)
}

func TestPutsBackOnlyWhatIsStillItsOwn(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	client := admin(t, server)
	config.LeaseTTL = time.Hour
	store, other := open(t, config), open(t, config)
	for _, key := range []string{"kept", "deleted", "taken", "removed", "leaving"} {
		storetest.Set(t, store, key, nil, mine)
	}
	storetest.Set(t, store, "deleted", mine, nil)
	storetest.Set(t, other, "removed", mine, nil)
	swapped, err := store.Swap(within(t, testTimeout), "removed", mine, theirs)
	require.NoError(t, err)
	require.False(t, swapped)
	storetest.Set(t, other, "taken", mine, theirs)

	revokeLeaseOf(t, client, "kept")
	storetest.Set(t, store, "leaving", mine, nil)
	for key, want := range map[string][]byte{"kept": mine, "deleted": nil, "taken": theirs, "removed": nil, "leaving": nil} {
		storetest.Holds(t, other, key, want)
	}

	revokeLeaseOf(t, client, "kept")
	storetest.Set(t, store, "new", nil, mine)
	storetest.Holds(t, other, "kept", mine)
}

func TestRecoversFromLostLeasesUnprompted(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	store := open(t, config)
	storetest.Set(t, store, "k", nil, mine)
	for range 2 {
		revokeLeaseOf(t, admin(t, server), "k")
		comesToHold(t, store, "k", mine)
	}
}

func TestSurvivesARestart(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	store := open(t, config)
	storetest.Set(t, store, "k", nil, mine)

	server.Stop()
	waiting := make(chan error, 1)
	go func() { waiting <- storetest.Increment(within(t, testTimeout), store, "count") }()
	server.Restart()
	require.NoError(t, <-waiting)
	comesToHold(t, store, "k", mine)

	server.Wipe()
	server.Restart()
	comesToHold(t, store, "k", mine)
	comesToHold(t, store, "count", []byte("1"))
}

func TestNamesTheEndpointAndClosesWhileEtcdIsGone(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	store := open(t, config)
	server.Stop()
	const brief = 300 * time.Millisecond
	_, getErr := store.Get(within(t, brief), "k")
	_, swapErr := store.Swap(within(t, brief), "k", nil, mine)
	_, openErr := etcd.Open(within(t, brief), config)
	config.Username, config.Password = "root", "secret"
	_, loginErr := etcd.Open(within(t, brief), config)
	for _, err := range []error{getErr, swapErr, openErr, loginErr} {
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, server.Address)
	}

	waiting := make(chan error, 1)
	go func() { waiting <- storetest.Increment(within(t, testTimeout), store, "count") }()
	require.NoError(t, store.Close())
	assert.ErrorContains(t, <-waiting, "closed")
}

func TestSpeaksTLSAndExplainsAnUntrustedCertificate(t *testing.T) {
	server, config := start(t, etcdtest.Options{TLS: true})
	storetest.Set(t, open(t, config), "k", nil, mine)
	config.Endpoints = []string{"https://" + server.Address}
	storetest.Set(t, open(t, config), "other", nil, mine)

	config.TLS = nil
	_, err := etcd.Open(within(t, 2*time.Second), config)
	assert.ErrorContains(t, err, "certificate")
	config.TLS = &tls.Config{RootCAs: server.TLS.RootCAs}
	_, err = etcd.Open(within(t, 300*time.Millisecond), config)
	assert.ErrorContains(t, err, server.Address, "the server demands a client certificate")
}

func TestLogsInAndDoesSoAgainAfterARestart(t *testing.T) {
	server, config := start(t, etcdtest.Options{})
	client, ctx := admin(t, server), within(t, testTimeout)
	must := func(_ any, err error) { require.NoError(t, err) }
	must(client.UserAdd(ctx, "root", "root-secret"))
	must(client.UserGrantRole(ctx, "root", "root"))
	must(client.UserAdd(ctx, "rank", "secret"))
	must(client.RoleAdd(ctx, "job"))
	must(client.RoleGrantPermission(ctx, "job", "/epmesh/default/", clientv3.GetPrefixRangeEnd("/epmesh/default/"),
		clientv3.PermissionType(clientv3.PermReadWrite)))
	must(client.UserGrantRole(ctx, "rank", "job"))
	must(client.AuthEnable(ctx))

	config.Username, config.Password = "rank", "wrong"
	_, err := etcd.Open(ctx, config)
	assert.ErrorContains(t, err, "authentication failed")

	config.Password = "secret"
	store := open(t, config)
	storetest.Set(t, store, "k", nil, mine)
	server.Restart()
	storetest.Set(t, store, "k", mine, theirs)

	config.Job = "forbidden"
	_, err = open(t, config).Get(ctx, "k")
	assert.ErrorContains(t, err, "permission denied")
}

func TestRefusesABadConfigWithoutConnecting(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	local := []string{"127.0.0.1:0"}
	for want, config := range map[string]etcd.Config{
		"no endpoints":    {},
		"not HOST:PORT":   {Endpoints: []string{"127.0.0.1"}},
		"put credentials": {Endpoints: []string{"http://user:secret@127.0.0.1:0"}},
		"turn TLS off":    {Endpoints: []string{"http://127.0.0.1:0"}, TLS: &tls.Config{}},
		"or neither":      {Endpoints: local, Username: "user"},
		"LeaseTTL is -1s": {Endpoints: local, LeaseTTL: -time.Second},
		"a shorter one":   {Endpoints: local, Job: strings.Repeat("j", 300)},
	} {
		_, err := etcd.Open(ended, config)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
}
