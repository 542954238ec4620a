//go:build !linux

package operator

import (
	"errors"
	"net"
)

var errUnsupported = errors.New("processes answer the tool only on Linux")

type process struct {
	pid     PID
	program string
	stopped bool
}

type finder struct{}

func (*finder) find(PID) (*process, error)    { return nil, errUnsupported }
func (*finder) findAll() ([]*process, error)  { return nil, errUnsupported }
func (*process) dial() (*net.UnixConn, error) { return nil, errUnsupported }
