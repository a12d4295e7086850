// Package etcd is a rendezvous store on an etcd cluster, for jobs that span hosts.
//
// A job's keys lie under /epmesh/JOB/. Each is attached to the lease of the [Store] that set it
// last, so it goes when that store closes, or soon after its process dies.
//
// The cluster may go away. Calls then wait for it until their context ends. If the lease has
// been lost by the time it is back, the store takes a new one and puts back those of its keys
// that nobody else has set. A key that another store deleted less than a third of the lease's
// TTL before the loss may come back too.
package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/rendezvous/internal/storekey"
)

const (
	attemptTimeout = 5 * time.Second
	closeTimeout   = time.Second
	retryPause     = 100 * time.Millisecond
)

var errClosed = errors.New("the store is closed")

// Store is one process's connection to its job's keys. It is safe for concurrent use.
type Store struct {
	client    *clientv3.Client
	endpoints string
	prefix    string
	ttl       int64                  // seconds
	failure   atomic.Pointer[string] // why the latest request failed, if it did

	life      context.Context // ends at Close
	stop      context.CancelFunc
	keeper    sync.WaitGroup
	closeOnce sync.Once

	turn      chan struct{} // a lock on the fields below, which can be waited for under a context
	lease     clientv3.LeaseID
	own       map[string][]byte // what this store has set, by full key
	restoring bool              // a lease was lost, and some own keys may not be back yet
}

var _ rendezvous.Store = (*Store)(nil)

// Open connects to etcd, waiting for it until ctx ends. The store outlives ctx, until Close.
func Open(ctx context.Context, config Config) (*Store, error) {
	settings, err := config.forClient()
	if err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	job, err := storekey.Job(config.Job)
	if err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	s := &Store{
		endpoints: strings.Join(config.Endpoints, ","),
		prefix:    "/epmesh/" + job + "/",
		ttl:       config.leaseSeconds(),
		turn:      make(chan struct{}, 1),
		own:       map[string][]byte{},
	}
	s.life, s.stop = context.WithCancel(context.Background())
	settings.DialOptions = append(settings.DialOptions, grpc.WithChainUnaryInterceptor(s.noteFailure))
	err = s.call(ctx, "connecting", func(ctx context.Context) (err error) {
		if s.client == nil {
			if s.client, err = dial(ctx, settings); err != nil {
				return err
			}
		}
		return s.grant(ctx)
	})
	if err != nil {
		s.stop()
		if s.client != nil {
			s.client.Close()
		}
		return nil, err
	}
	lease := s.lease
	s.keeper.Go(func() { s.keep(lease) })
	return s, nil
}

// dial lets ctx bound logging in, but not the client's life, which it would if passed directly.
func dial(ctx context.Context, settings clientv3.Config) (*clientv3.Client, error) {
	life, cancel := context.WithCancel(context.Background())
	detach := context.AfterFunc(ctx, cancel)
	settings.Context = life
	client, err := clientv3.New(settings)
	if !detach() && err == nil {
		client.Close()
		return nil, ctx.Err()
	}
	return client, err
}

// Get returns the value of key, or nil if it has none.
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := storekey.Check(key); err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	var value []byte
	err := s.call(ctx, "reading "+s.prefix+key, func(ctx context.Context) error {
		reply, err := s.client.Get(ctx, s.prefix+key)
		if err == nil && len(reply.Kvs) > 0 {
			value = reply.Kvs[0].Value
		}
		return err
	})
	return value, err
}

// Swap atomically sets key to value if it now holds old, and reports whether it did.
// A nil old stands for an absent key, and a nil value deletes the key.
// After an error, the swap may or may not have happened.
func (s *Store) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	if err := storekey.Check(key, old, value); err != nil {
		return false, fmt.Errorf("etcd: %w", err)
	}
	key = s.prefix + key
	var swapped, replyLost bool
	err := s.call(ctx, "writing "+key, s.inTurn(func(ctx context.Context) error {
		found, err := s.swap(ctx, key, old, value)
		lostLease := errors.Is(err, rpctypes.ErrLeaseNotFound)
		lostKey := err == nil && !found.swapped && found.value == nil && s.own[key] != nil
		if lostLease || lostKey && !replyLost {
			if err := s.repair(ctx); err != nil {
				return err
			}
			found, err = s.swap(ctx, key, old, value)
		}
		if err != nil {
			replyLost = replyLost || transient(err)
			return err
		}
		// An attempt whose reply was lost may have done the work already.
		done := bytes.Equal(found.value, value) && (value == nil || found.lease == s.lease)
		swapped = found.swapped || replyLost && done
		if swapped && value == nil {
			delete(s.own, key)
		} else if swapped {
			s.own[key] = bytes.Clone(value)
		}
		return nil
	}))
	return swapped, err
}

// outcome is a transaction's result and, if it did not swap, what the key held.
type outcome struct {
	swapped bool
	value   []byte
	lease   clientv3.LeaseID
}

// swap makes one transaction. The caller has the turn.
func (s *Store) swap(ctx context.Context, key string, old, value []byte) (outcome, error) {
	condition := clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
	if old != nil {
		condition = clientv3.Compare(clientv3.Value(key), "=", string(old))
	}
	change := clientv3.OpDelete(key)
	if value != nil {
		change = clientv3.OpPut(key, string(value), clientv3.WithLease(s.lease))
	}
	reply, err := s.client.Txn(ctx).If(condition).Then(change).Else(clientv3.OpGet(key)).Commit()
	if err != nil {
		return outcome{}, err
	}
	found := outcome{swapped: reply.Succeeded}
	for _, response := range reply.Responses {
		for _, held := range response.GetResponseRange().GetKvs() {
			found.value, found.lease = held.Value, clientv3.LeaseID(held.Lease)
		}
	}
	return found, nil
}

// Close deletes the store's keys and disconnects. It waits for etcd for a second at most, and
// otherwise leaves the keys to expire. Calls in progress, and later ones, fail.
func (s *Store) Close() error {
	var err error
	s.closeOnce.Do(func() {
		s.stop()
		s.keeper.Wait()
		ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
		defer cancel()
		_ = s.inTurn(func(ctx context.Context) error {
			_, err := s.client.Revoke(ctx, s.lease)
			return err
		})(ctx)
		if err = s.client.Close(); err != nil {
			err = fmt.Errorf("etcd at %s: closing: %w", s.endpoints, err)
		}
	})
	return err
}

// inTurn makes f wait until nothing else uses the lease or the record of own keys.
func (s *Store) inTurn(f func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case s.turn <- struct{}{}:
			defer func() { <-s.turn }()
			return f(ctx)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// call repeats attempt until it succeeds or fails for good, ctx ends or the store closes.
func (s *Store) call(ctx context.Context, doing string, attempt func(context.Context) error) error {
	bounded, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	for bounded.Err() == nil && s.life.Err() == nil {
		err := attempt(bounded)
		if err == nil {
			return nil
		}
		if !transient(err) && bounded.Err() == nil {
			return fmt.Errorf("etcd at %s: %s: %w", s.endpoints, doing, err)
		}
		pause(bounded)
	}
	err := ctx.Err()
	if err == nil {
		err = errClosed
	} else if failure := s.failure.Load(); failure != nil {
		err = fmt.Errorf("%w (%s)", err, *failure)
	}
	return fmt.Errorf("etcd at %s: %s: %w", s.endpoints, doing, err)
}

// noteFailure keeps gRPC's account of a failed request, such as a refused connection or a bad
// certificate. The client replaces it with the bare error of the context.
func (s *Store) noteFailure(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if err == nil {
		s.failure.Store(nil)
	} else if text := status.Convert(err).Message(); ctx.Err() == nil || text != ctx.Err().Error() {
		s.failure.Store(&text)
	}
	return err
}

// transient reports whether err may pass, as when a member restarts or a leader is elected.
func transient(err error) bool {
	code := status.Code(err)
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = known.Code()
	}
	return code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(retryPause):
	}
}
