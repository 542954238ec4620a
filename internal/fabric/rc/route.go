package rc

import (
	"net"
	"syscall"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/settings"
)

// surveyor is a provider that can say, mostly without a system call, that it has no device.
type surveyor interface {
	Usable(allowed []string) error
}

// CheckDial implements [fabric.Fabric]. What rules RDMA out whatever the route
// is asked first, since it costs less and is the better reason.
func (f *Fabric) CheckDial(raw syscall.RawConn, t fabric.Target, s *settings.Settings) (fabric.Target, error) {
	if err := allow(t, s.RDMAAddr(t.Addr.Addr()), s.Destinations); err != nil {
		return t, err
	}
	if p, ok := f.Provider.(surveyor); ok {
		if err := p.Usable(s.Devices); err != nil {
			return t, err
		}
	}
	t, why := route.CheckDial(raw, t, s)
	if why != nil {
		return t, why
	}
	return t, nil
}

func (s *session) CheckRoute(tcp *net.TCPConn) error {
	local, remote := s.qp.Addrs()
	if why := route.Check(tcp, route.Path{Local: local.Addr(), Remote: remote.Addr()}, s.settings); why != nil {
		return why
	}
	return nil
}
