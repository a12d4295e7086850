package mesh

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

// callLimit bounds one attempt to reach an address, so that a dead one does not use up the timeout.
const callLimit = 3 * time.Second

// record is what a rank leaves in the store.
type record struct {
	Addresses []string
	Token     string
	Host      string
	PID       int
}

func recordKey(rank int) string { return fmt.Sprintf("rank-%d", rank) }

// publish takes this rank's number in the store. A record that nobody answers for is a leftover.
func (m *Mesh) publish(ctx context.Context, addresses []string) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, m.Timeout(), ErrTimeout)
	defer cancel()
	defer func() {
		if err != nil && errors.Is(context.Cause(ctx), ErrTimeout) {
			err = fmt.Errorf("%w: %w", Explain(ErrTimeout, "the store did not answer within %v", m.Timeout()), err)
		}
	}()
	host, _ := os.Hostname()
	ours := Encode(record{Addresses: addresses, Token: m.token, Host: host, PID: os.Getpid()})
	for {
		old, err := m.config.Store.Get(ctx, recordKey(m.Rank()))
		if err != nil {
			return fmt.Errorf("reading the store: %w", err)
		}
		var holder record
		if json.Unmarshal(old, &holder) == nil {
			conn, err := m.call(ctx, holder)
			if err == nil {
				conn.Close()
			}
			if err == nil || errors.Is(err, errWrongSecret) {
				return Explain(ErrMismatch, "two processes claim rank %d: this one (%d on %s) and %d on %s",
					m.Rank(), os.Getpid(), host, holder.PID, holder.Host)
			}
		}
		swapped, err := m.config.Store.Swap(ctx, recordKey(m.Rank()), old, ours)
		if err != nil {
			return fmt.Errorf("writing to the store: %w", err)
		}
		if swapped {
			m.record = ours
			return nil
		}
	}
}

// checkHolder returns a refusal if another process than the one with the token has taken a rank's number.
func (m *Mesh) checkHolder(ctx context.Context, rank int, token string) error {
	published, err := m.config.Store.Get(ctx, recordKey(rank))
	if err != nil {
		return fmt.Errorf("reading the store: %w", err)
	}
	var holder record
	if json.Unmarshal(published, &holder) != nil {
		return errAbsent
	}
	if holder.Token != token {
		return Explain(ErrMismatch, "rank %d has been replaced by process %d on %s: close this mesh", rank, holder.PID, holder.Host)
	}
	return nil
}

// withdraw deletes our record, unless a later incarnation has replaced it.
func (m *Mesh) withdraw() {
	if m.record == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), Linger)
	defer cancel()
	if _, err := m.config.Store.Swap(ctx, recordKey(m.Rank()), m.record, nil); err != nil {
		m.Logger().Info("this rank's record stays in the store", "error", err)
	}
}

// call returns a connection to the process behind a record, with both proofs done.
func (m *Mesh) call(ctx context.Context, r record) (net.Conn, error) {
	err := fmt.Errorf("it is on %s, and has no address that can be reached from here", r.Host)
	for _, address := range m.driver.Reachable(r.Addresses) {
		var conn net.Conn
		if conn, err = m.callAddress(ctx, address, r.Token); err == nil || errors.Is(err, errWrongSecret) {
			return conn, err
		}
	}
	return nil, err
}

func (m *Mesh) callAddress(ctx context.Context, address, token string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, min(callLimit, m.Timeout()/2))
	defer cancel()
	conn, err := m.driver.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	err = within(ctx, conn, func() error { return credentials{token, m.config.Secret}.proveAsCaller(conn) })
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// within runs talk, and closes the connection if that fails or the context ends first.
func within(ctx context.Context, conn net.Conn, talk func() error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := talk()
	if !stop() && !isRefusal(err) {
		err = errors.New("it did not answer")
	}
	if err != nil {
		conn.Close()
	}
	return err
}
