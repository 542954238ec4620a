package listener

import (
	"context"
	"net"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/handshake"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// patience is how many times longer a listener waits than a dialer would, so
// that a dialer that is alive gives up first, and keeps its connection.
const patience = 10

var errPlainClient = reason.New(reason.PlainPeer, "the client announced no faster transport")

// admit starts the set-up of a session from a door, or turns it down.
func (l *Listener) admit(s fabric.Session, kind transport.Kind) {
	if why := l.config.Ledger.Drained(kind); why != nil {
		handshake.Refuse(s, why.Code)
		return
	}
	if s.Affordable() != nil || !l.startSetup() {
		handshake.Refuse(s, reason.Busy)
		return
	}
	go func() {
		defer l.endSetup()
		ctx, cancel := context.WithTimeout(l.ctx, patience*l.config.Settings.SetupTimeout)
		defer cancel()
		switch a := l.lobby.Serve(ctx, s, l.expecting); {
		case a.Link != nil:
			l.enqueue(conn.New(conn.Config{
				Network: l.Addr().Network(), Lifeline: a.TCP, Link: a.Link,
				Settings: l.config.Settings, Ledger: l.config.Ledger,
			}))
		case a.TCP != nil:
			l.enqueuePlain(a.TCP, a.Why)
		}
	}()
}

func (l *Listener) startSetup() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.setups >= l.maxSetups || len(l.queue) >= l.maxQueued {
		return false
	}
	l.setups++
	return true
}

func (l *Listener) endSetup() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setups--
}

func (l *Listener) expecting(on bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if on {
		l.announced++
		l.wakePump()
	} else {
		l.announced--
	}
}

func (l *Listener) enqueuePlain(tcp *net.TCPConn, why *reason.Error) {
	if why == nil {
		why = l.whyPlain(tcp)
	}
	l.config.Ledger.Plain(tcp, why)
	l.enqueue(tcp)
}

// whyPlain blames the door that the client would have used if that is shut,
// then the way by which the connection came, and otherwise the client.
func (l *Listener) whyPlain(tcp *net.TCPConn) *reason.Error {
	ends := sock.Ends(tcp)
	local := ends.Remote.Addr().IsLoopback() || ends.Remote.Addr() == ends.Local.Addr()
	why := reason.SwitchedOff
	for _, d := range l.doors {
		if local || d.fabric.Transport() != transport.SharedMemory {
			if why = d.whyShut(); why == nil {
				why = l.config.Ledger.Drained(d.fabric.Transport())
			}
			if why == nil && !local {
				why = route.ExplainArrival(tcp, l.config.Settings)
			}
			break
		}
	}
	if why == nil {
		return errPlainClient
	}
	return why
}
