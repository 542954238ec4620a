package rdma

import (
	"bytes"

	"github.com/go-rdma/rdma/internal/reason"
)

// greeting is the private data of a request, an acceptance or a rejection:
//
//	magic (8 bytes), version (1), flags (1), length of the code (1), code
//
// The fabric pads it with zeros. Every version keeps the first two fields.
type greeting struct {
	version  protocolVersion
	loopback bool        // requests only: a loopback address was dialed
	code     reason.Code // rejections only
}

type protocolVersion uint8

const (
	magic                   = "rdmanet\x00"
	version protocolVersion = 1

	loopbackFlag = 1 << 0
	maxCode      = 32
)

func (g greeting) bytes() []byte {
	var flags byte
	if g.loopback {
		flags = loopbackFlag
	}
	code := g.code[:min(len(g.code), maxCode)]
	return append(append([]byte(magic), byte(g.version), flags, byte(len(code))), code...)
}

// parseGreeting reports false for the data of other programs.
func parseGreeting(data []byte) (greeting, bool) {
	const fixed = 3
	data, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok || len(data) < fixed {
		return greeting{}, false
	}
	g := greeting{version: protocolVersion(data[0])}
	if g.version != version {
		return g, true
	}
	length := int(data[2])
	if length > min(maxCode, len(data)-fixed) {
		return greeting{}, false
	}
	g.loopback, g.code = data[1]&loopbackFlag != 0, reason.Code(data[fixed:fixed+length])
	return g, true
}
