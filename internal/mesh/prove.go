package mesh

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
)

// Before anything is parsed, each side proves that it knows the listener's token from the store, and the
// job's secret. Neither crosses the connection. This part is the same in every wire version, so that
// ranks of different versions get far enough to say so.
//
//	caller    magic, nonce
//	listener  nonce
//	caller    proof
//	listener  proof, if the caller knew the token
const (
	magic      = "epmesh\r\n"
	nonceBytes = 16
)

var (
	errStranger    = errors.New("the other end is not a rank of this job")
	errWrongSecret = errors.New("the other end has a different secret")
)

type credentials struct{ token, secret string }

// proof has one half for the token alone, which tells a wrong secret from a stale address.
func (c credentials) proof(role string, nonces []byte) []byte {
	var proof []byte
	for _, key := range []string{c.token, c.token + "\x00" + c.secret + "\x01"} {
		mac := hmac.New(sha256.New, []byte(key))
		mac.Write([]byte(role))
		mac.Write(nonces)
		proof = mac.Sum(proof)
	}
	return proof
}

func (c credentials) verify(r io.Reader, role string, nonces []byte) error {
	want := c.proof(role, nonces)
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil {
		return errStranger
	}
	switch {
	case !hmac.Equal(got[:sha256.Size], want[:sha256.Size]):
		return errStranger
	case !hmac.Equal(got, want):
		return errWrongSecret
	}
	return nil
}

func (c credentials) proveAsCaller(conn io.ReadWriter) error {
	nonces := make([]byte, 2*nonceBytes)
	rand.Read(nonces[:nonceBytes])
	if _, err := conn.Write(append([]byte(magic), nonces[:nonceBytes]...)); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, nonces[nonceBytes:]); err != nil {
		return err
	}
	if _, err := conn.Write(c.proof("caller", nonces)); err != nil {
		return err
	}
	return c.verify(conn, "listener", nonces)
}

func (c credentials) proveAsListener(conn io.ReadWriter) error {
	greeting := make([]byte, len(magic)+2*nonceBytes)
	nonces := greeting[len(magic):]
	if _, err := io.ReadFull(conn, greeting[:len(magic)+nonceBytes]); err != nil {
		return err
	}
	if !bytes.HasPrefix(greeting, []byte(magic)) {
		return errStranger
	}
	rand.Read(nonces[nonceBytes:])
	if _, err := conn.Write(nonces[nonceBytes:]); err != nil {
		return err
	}
	verdict := c.verify(conn, "caller", nonces)
	if errors.Is(verdict, errStranger) {
		return verdict
	}
	_, err := conn.Write(c.proof("listener", nonces))
	return errors.Join(verdict, err)
}
