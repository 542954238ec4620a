package pgas

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
)

// Every connection starts with both sides proving that they know the secret:
//
//	listener  "RDMAPGAS", version (1 byte), a nonce (16)
//	dialer    a greeting, its proof (32)
//	listener  a verdict (1), the group's id (8), its proof (32)
//
// A proof is the HMAC-SHA256 of all that has come before it. Numbers are little-endian.
const (
	opening   = "RDMAPGAS\x01"
	nonceSize = 16
)

// groupID is random, and tells a group from an earlier one with the same settings.
type groupID uint64

type greeting struct {
	Group    groupID // zero for a rank that enrols with rank 0
	Size     uint32
	From, To Rank
	Port     uint16 // at which a rank that enrols listens
	Nonce    [nonceSize]byte
}

type verdict uint8

const (
	admitted verdict = iota
	wrongSecret
	wrongSize
	rankTaken
	wrongGroup
	groupFull
	exiled
)

var (
	errGroupFull = errors.New("all ranks have joined already; give every process a rank of its own, and restart all together")
	errExiled    = errors.New("this rank counts as lost")
	refusals     = [...]error{
		wrongSecret: errors.New("the secrets differ; give every rank the same PGAS_SECRET"),
		wrongSize:   errors.New("the sizes differ; give every rank the same one"),
		rankTaken:   errors.New("this rank has joined already; give every process a rank of its own"),
		wrongGroup:  errors.New("the listener is another rank, or of another group"),
		groupFull:   errGroupFull,
		exiled:      errExiled,
	}
)

func proof(secret string, transcript ...[]byte) []byte {
	mac := hmac.New(sha256.New, []byte(secret))
	for _, part := range transcript {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

func readExactly(c net.Conn, n int) ([]byte, error) {
	b := make([]byte, n)
	_, err := io.ReadFull(c, b)
	return b, err
}

// knock is the dialer's part.
func knock(c net.Conn, secret string, g greeting) (groupID, error) {
	challenge, err := readExactly(c, len(opening)+nonceSize)
	if err != nil {
		return 0, err
	}
	if !bytes.HasPrefix(challenge, []byte(opening)) {
		return 0, fmt.Errorf("%w: %v is no rank, or runs another version: it said %q", ErrRefused, c.RemoteAddr(), challenge[:len(opening)])
	}
	_, _ = rand.Read(g.Nonce[:])
	mine, _ := binary.Append(nil, binary.LittleEndian, g)
	if _, err = c.Write(slices.Concat(mine, proof(secret, challenge, mine))); err != nil {
		return 0, err
	}
	answer, err := readExactly(c, 9+sha256.Size)
	if err != nil {
		return 0, err
	}
	v := verdict(answer[0])
	if !hmac.Equal(answer[9:], proof(secret, challenge, mine, answer[:9])) {
		v = wrongSecret
	}
	if int(v) >= len(refusals) {
		v = wrongGroup
	}
	if v != admitted {
		return 0, fmt.Errorf("%w at %v: %w", ErrRefused, c.RemoteAddr(), refusals[v])
	}
	return groupID(binary.LittleEndian.Uint64(answer[1:])), nil
}

// admit is the listener's part. It asks judge about members only.
func admit(c net.Conn, secret string, id groupID, judge func(greeting) verdict) (g greeting, ok bool) {
	challenge := append([]byte(opening), make([]byte, nonceSize)...)
	_, _ = rand.Read(challenge[len(opening):])
	if _, err := c.Write(challenge); err != nil {
		return g, false
	}
	theirs, err := readExactly(c, binary.Size(g)+sha256.Size)
	if err != nil {
		return g, false
	}
	n, _ := binary.Decode(theirs, binary.LittleEndian, &g)
	if !hmac.Equal(theirs[n:], proof(secret, challenge, theirs[:n])) {
		_, _ = c.Write(make([]byte, 9+sha256.Size)) // which proves nothing, and gives nothing away
		return g, false
	}
	v := judge(g)
	answer := binary.LittleEndian.AppendUint64([]byte{byte(v)}, uint64(id))
	_, err = c.Write(append(answer, proof(secret, challenge, theirs[:n], answer)...))
	return g, err == nil && v == admitted
}
