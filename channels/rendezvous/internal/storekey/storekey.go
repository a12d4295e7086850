// Package storekey holds the rules for job names, keys and values that all rendezvous
// stores share, so that what works on one store works on the others.
package storekey

import (
	"fmt"
	"net/url"
)

// maxBytes leaves room for a prefix within the 255 bytes of a file name.
const maxBytes = 200

// Job returns a form of the job's name that has no slash or control character, and that
// differs for different jobs. The empty name means "default".
func Job(name string) (string, error) {
	if name == "" {
		return "default", nil
	}
	escaped := url.PathEscape(name)
	if len(escaped) > maxBytes {
		return "", fmt.Errorf("job name %.20q... takes %d bytes but at most %d fit: use a shorter one",
			name, len(escaped), maxBytes)
	}
	return escaped, nil
}

// Check returns an error unless key is valid and each of values is nil or not empty.
func Check(key string, values ...[]byte) error {
	if key == "" || len(key) > maxBytes {
		return fmt.Errorf("key has %d bytes but must have 1 to %d", len(key), maxBytes)
	}
	for _, c := range key {
		if c != '-' && (c < '0' || c > '9') && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') {
			return fmt.Errorf("key %q contains %q: use letters, digits and hyphens", key, c)
		}
	}
	for _, value := range values {
		if value != nil && len(value) == 0 {
			return fmt.Errorf("key %q: a value may not be empty (use nil for none)", key)
		}
	}
	return nil
}
