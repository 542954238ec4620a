package setup

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func lingerZero(_, _ string, socket syscall.RawConn) (err error) {
	closed := socket.Control(func(fd uintptr) {
		err = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	})
	return errors.Join(closed, err)
}

func TestLingerZeroFromControlResetsAStreamOnALink(t *testing.T) {
	for name, connect := range map[string]func(*rig) (aborting, other net.Conn){
		"dialer": func(r *rig) (net.Conn, net.Conn) {
			r.base.Control = lingerZero
			r.listen()
			return r.dial(r.address()), r.accept()
		},
		"listener": func(r *rig) (net.Conn, net.Conn) {
			config := net.ListenConfig{Control: lingerZero}
			config.SetMultipathTCP(false) // whose listener does not pass the option on
			r.listenWith(&config)
			dialed := r.dial(r.address())
			return r.accept(), dialed
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				aborting, other := connect(r)
				r.requireCarried(aborting, other)
				require.NoError(t, aborting.Close())
				_, err := other.Read(make([]byte, 1))
				require.ErrorIs(t, err, syscall.ECONNRESET)
			})
		})
	}
}
