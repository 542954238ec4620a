package wire

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
)

// Token is 128 bits that only those who were told can know.
type Token [16]byte

// NewToken returns a random token.
func NewToken() (t Token) {
	_, _ = rand.Read(t[:]) // never fails
	return t
}

// Equal compares in constant time.
func (t Token) Equal(other Token) bool { return subtle.ConstantTimeCompare(t[:], other[:]) == 1 }

// Purpose keeps a hash that was made for one use from serving another.
type Purpose string

// The purposes. Those with a side in their name are made by that side.
const (
	ForSecret     Purpose = "secret"      // of a stream, from both nonces
	ForMarker     Purpose = "marker"      // from the reader's token
	ClientAgain   Purpose = "call"        // from the secret
	ServerAgain   Purpose = "answer"      // from the secret
	ClientPropose Purpose = "client asks" // from the secret and the first bytes
	ServerPropose Purpose = "server asks"
	ClientAccept  Purpose = "client accepts"
	ServerAccept  Purpose = "server accepts"
)

// Hash returns the first half of the SHA-256 of the purpose, the token and the parts,
// each but the token behind its length as a varint.
func (t Token) Hash(p Purpose, parts ...[]byte) Token {
	b := append(append(append(make([]byte, 0, 256), byte(len(p))), p...), t[:]...)
	for _, part := range parts {
		b = append(binary.AppendUvarint(b, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(b)
	return Token(sum[:])
}
