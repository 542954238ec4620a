package setup

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/handshake"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

// requireLink requires that an announced connection gets its link on both sides.
func (r *rig) requireLink(offer *handshake.Offer, c net.Conn) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), testnet.Patience)
	defer cancel()
	_, err := offer.Finish(ctx, c.(*net.TCPConn))
	require.NoError(r.t, err)
	_, plain := r.accept().(*net.TCPConn)
	assert.False(r.t, plain)
}

func (r *rig) announce(ends fabric.Ends) *handshake.Offer {
	r.t.Helper()
	offer := handshake.NewOffer(r.knock(), ends)
	r.t.Cleanup(offer.Close)
	require.NoError(r.t, offer.Announce(r.t.Context()))
	return offer
}

func TestLateAnnouncementOfACancelledDialDisplacesNobody(t *testing.T) {
	for name, lingers := range map[string]bool{"gone before the connection": false, "handed the connection": true} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				var answers atomic.Int32
				seated, release := make(chan struct{}), make(chan struct{})
				r.server.send = func(nth int, _ *fabric.Message) error {
					if nth == 1 && answers.Add(1) == 2 {
						close(seated)
						<-release
					}
					return nil
				}
				r.listen()
				var live *handshake.Offer
				c := r.connectAfter(func(ends fabric.Ends) {
					live = r.announce(ends)
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					go func() { <-seated; cancel() }()
					cancelled := handshake.NewOffer(r.knock(), ends)
					require.ErrorIs(t, cancelled.Announce(ctx), context.Canceled)
					cancelled.Close()
					if !lingers {
						close(release)
						r.requireNothingToAccept()
					}
				})
				if lingers {
					r.requireNothingToAccept()
					close(release)
				}
				r.requireLink(live, c)
			})
		})
	}
}

func TestNewAnnouncementDisplacesAnAbandonedOne(t *testing.T) {
	onBothFabrics(t, func(_ *testing.T, r *rig) {
		r.listen()
		var live *handshake.Offer
		c := r.connectAfter(func(ends fabric.Ends) {
			r.announce(ends)
			live = r.announce(ends)
		})
		r.requireLink(live, c)
	})
}

func TestResetConnectionDoesNotTakeTheNextAnnouncement(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.listen()
		// It waits in the kernel's queue, since nobody accepts.
		first := r.connectAfter(func(fabric.Ends) {}).(*net.TCPConn)
		sock.Reset(first)
		live := r.announce(sock.Ends(first))
		require.IsType(t, &net.TCPConn{}, r.accept())
		d := net.Dialer{LocalAddr: first.LocalAddr(), Timeout: time.Minute}
		r.requireLink(live, r.keep(d.Dial("tcp", r.listener.Addr().String())))
	})
}
