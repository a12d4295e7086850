package harness

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/rendezvous/etcd"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Secrets come from the environment, where other users cannot list them.
const (
	SecretVariable   = "EPMESH_SECRET"
	PasswordVariable = "EPMESH_ETCD_PASSWORD"
)

const dirScheme, etcdScheme = "dir:", "etcd://"

// Etcd says how to get into an etcd store. CA, Cert and Key are paths of PEM files.
type Etcd struct{ CA, Cert, Key, User string }

func (s *Setup) checkStore() error {
	isEtcd := strings.HasPrefix(s.Store, etcdScheme)
	switch {
	case s.Store == dirScheme || s.Store != "" && !isEtcd && !strings.HasPrefix(s.Store, dirScheme):
		return usage.Errorf("--store is %q but must be dir:PATH or etcd://HOST:PORT[,HOST:PORT]", s.Store)
	case !isEtcd && s.Etcd != Etcd{}:
		return usage.Errorf("the --etcd flags need --store etcd://HOST:PORT")
	case (s.Etcd.Cert == "") != (s.Etcd.Key == ""):
		return usage.Errorf("--etcd-cert and --etcd-key go together")
	case s.Etcd.User != "" && os.Getenv(PasswordVariable) == "":
		return usage.Errorf("--etcd-user needs its password in %s", PasswordVariable)
	case !isEtcd:
		return nil
	}
	for _, endpoint := range s.endpoints() {
		if host, port, err := net.SplitHostPort(endpoint); err != nil || host == "" || port == "" {
			return usage.Errorf("--store has the endpoint %q, which is not HOST:PORT", endpoint)
		}
	}
	return nil
}

func (s *Setup) endpoints() []string {
	return strings.Split(strings.ReplaceAll(s.Store, etcdScheme, ""), ",")
}

// OpenStore opens the store that Setup.Store names. Call release after closing the mesh.
func (s *Setup) OpenStore(ctx context.Context) (store rendezvous.Store, release func(), err error) {
	if store, release, err = s.openStore(ctx); err == nil && s.Epoch != 0 {
		store = prefixed{store, fmt.Sprintf("epoch-%d-", s.Epoch)}
	}
	return store, release, err
}

// prefixed keeps a rank that has moved on from calling a peer's previous mesh, which may still be closing.
type prefixed struct {
	store  rendezvous.Store
	prefix string
}

func (p prefixed) Get(ctx context.Context, key string) ([]byte, error) {
	return p.store.Get(ctx, p.prefix+key)
}

func (p prefixed) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	return p.store.Swap(ctx, p.prefix+key, old, value)
}

func (s *Setup) openStore(ctx context.Context) (store rendezvous.Store, release func(), err error) {
	if path, ok := strings.CutPrefix(s.Store, dirScheme); ok {
		store, err = rendezvous.Dir(path, s.Job)
		return store, func() {}, usage.Mark(err)
	}
	config := etcd.Config{Endpoints: s.endpoints(), Job: s.Job}
	if s.Etcd.User != "" {
		config.Username, config.Password = s.Etcd.User, os.Getenv(PasswordVariable)
	}
	if config.TLS, err = s.Etcd.tls(); err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	opened, err := etcd.Open(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	return opened, func() { opened.Close() }, nil
}

func (e Etcd) tls() (*tls.Config, error) {
	if e.CA == "" && e.Cert == "" {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if e.CA != "" {
		pem, err := os.ReadFile(e.CA)
		if err != nil {
			return nil, usage.Errorf("--etcd-ca: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, usage.Errorf("--etcd-ca: %s holds no PEM certificate", e.CA)
		}
	}
	if e.Cert != "" {
		pair, err := tls.LoadX509KeyPair(e.Cert, e.Key)
		if err != nil {
			return nil, usage.Errorf("--etcd-cert and --etcd-key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
