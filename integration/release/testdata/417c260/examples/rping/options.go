package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"strings"
)

// The sizes of a ping, with its final zero byte.
const (
	minSize = 32
	maxSize = math.MaxUint16
)

type options struct {
	server, client, verbose bool
	host                    string
	port, count, size       uint
}

func parseOptions(args []string, help io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("rping", flag.ContinueOnError)
	flags.SetOutput(help)
	flags.BoolVar(&o.server, "s", false, "be the server")
	flags.BoolVar(&o.client, "c", false, "be the client")
	flags.StringVar(&o.host, "a", "", "the server's `address` or name (for a server, all IPv4 addresses by default)")
	flags.UintVar(&o.port, "p", 7174, "the server's `port`")
	flags.UintVar(&o.count, "C", 0, "`number` of pings that a client sends (default no limit)")
	flags.UintVar(&o.size, "S", 64, "`bytes` in a client's ping")
	flags.BoolVar(&o.verbose, "v", false, "print each ping")
	flags.Bool("V", true, "check each answer, which a client always does")
	switch err = flags.Parse(unbundle(args)); {
	case err != nil:
	case flags.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; give the address with -a", flags.Arg(0))
	case o.server == o.client:
		err = errors.New("give either -s for the server or -c for the client")
	case o.client && o.host == "":
		err = errors.New("give the server's address with -a")
	case o.port > math.MaxUint16:
		err = fmt.Errorf("-p %d: want a port up to %d", o.port, math.MaxUint16)
	case o.size < minSize || o.size > maxSize:
		err = fmt.Errorf("-S %d: want from %d to %d bytes", o.size, minSize, maxSize)
	}
	return o, err
}

// unbundle rewrites getopt's short forms, such as -cv and -C10, for package flag.
func unbundle(args []string) (plain []string) {
	const switches, valued = "scvV", "apCS"
	for _, arg := range args {
		for len(arg) > 2 && arg[0] == '-' && arg[2] != '=' && strings.Contains(switches, arg[1:2]) {
			plain, arg = append(plain, arg[:2]), "-"+arg[2:]
		}
		if len(arg) > 2 && arg[0] == '-' && arg[2] != '=' && strings.Contains(valued, arg[1:2]) {
			plain, arg = append(plain, arg[:2]), arg[2:]
		}
		plain = append(plain, arg)
	}
	return plain
}

// resolve returns the server's address.
func (o options) resolve(ctx context.Context) (netip.AddrPort, error) {
	addr, err := netip.ParseAddr(o.host)
	switch {
	case o.host == "":
		addr = netip.IPv4Unspecified()
	case err != nil:
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", o.host)
		if err != nil {
			return netip.AddrPort{}, err
		}
		addr = addrs[0].Unmap()
	}
	return netip.AddrPortFrom(addr, uint16(o.port)), nil
}
