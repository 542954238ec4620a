package provider

import (
	"bytes"
	"slices"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/wire"
)

// greeting is the private data of a request, an acceptance or a rejection:
//
//	magic (8 bytes), version (1), flags (1), length of the code (1), code, intro
//
// The fabric pads it with zeros. Every version keeps the first two fields.
type greeting struct {
	version  protocolVersion
	loopback bool        // requests only: a loopback address was dialed
	code     reason.Code // rejections only
	intro    []byte      // requests only
}

type protocolVersion uint8

const (
	magic                   = "rdmanet\x00"
	version protocolVersion = wire.Version

	loopbackFlag = 1 << 0
	maxCode      = 32
)

func (g greeting) bytes() []byte {
	var flags byte
	if g.loopback {
		flags = loopbackFlag
	}
	code := g.code[:min(len(g.code), maxCode)]
	return slices.Concat([]byte(magic), []byte{byte(g.version), flags, byte(len(code))}, []byte(code), g.intro)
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
	g.intro = slices.Clone(data[fixed+length:])
	return g, true
}
