package rendezvous

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/epmesh/epmesh/channels/rendezvous/internal/storekey"
)

// Memory returns an empty store for ranks that live in one process.
func Memory() Store { return &memory{values: map[string][]byte{}} }

type memory struct {
	mu     sync.Mutex
	values map[string][]byte
}

func (m *memory) Get(ctx context.Context, key string) ([]byte, error) {
	if err := checkCall(ctx, key); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return bytes.Clone(m.values[key]), nil
}

func (m *memory) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	if err := checkCall(ctx, key, old, value); err != nil {
		return false, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !bytes.Equal(m.values[key], old) {
		return false, nil
	}
	if value == nil {
		delete(m.values, key)
	} else {
		m.values[key] = bytes.Clone(value)
	}
	return true, nil
}

// checkCall refuses a call whose arguments are invalid or whose context has ended.
func checkCall(ctx context.Context, key string, values ...[]byte) error {
	if err := storekey.Check(key, values...); err != nil {
		return fmt.Errorf("rendezvous: %w", err)
	}
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("rendezvous: key %s: %w", key, err)
	}
	return nil
}
