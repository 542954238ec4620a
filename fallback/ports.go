package fallback

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// timeWait is how long Linux keeps a closed connection's port.
const timeWait = time.Minute

// ports counts the source ports that dials have bound. A port that connect picks
// serves many destinations, but a bound one is lost to the whole host, even in
// TIME_WAIT. So a process binds at most half of them.
type ports struct{ bound atomic.Int64 }

var maxBound = sync.OnceValue(func() int64 { return int64(sock.EphemeralPorts() / 2) })

func (p *ports) check() error {
	if n := p.bound.Load(); n > 0 && n >= maxBound() {
		return reason.New(reason.Busy, fmt.Sprintf("this process holds %d ports, half of net.ipv4.ip_local_port_range", n))
	}
	return nil
}

func (p *ports) take() { p.bound.Add(1) }

// release gives a port back, after TIME_WAIT if it may be waiting there.
func (p *ports) release(waiting bool) {
	if waiting {
		time.AfterFunc(timeWait, func() { p.release(false) })
		return
	}
	p.bound.Add(-1)
}
