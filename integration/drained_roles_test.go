package integration

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// testament is the stream of drainRole, which writes a part of it.
var testament = testnet.Payload{Seed: 43, Size: mib}

// obey connects as sendRole does, and then answers each line of input, a word and
// a number, with "ok".
func obey(args []string, dial bool, do func(c net.Conn, word string, n int) error) error {
	n := networkNamed(args[0])
	c, err := connectOnce(n, dial, args[1])
	if err == nil {
		err = checkTransport(n, c)
	}
	for input := bufio.NewScanner(os.Stdin); err == nil; {
		fmt.Println("ok")
		if !input.Scan() {
			break
		}
		word, number, _ := strings.Cut(input.Text(), " ")
		size, _ := strconv.Atoi(number)
		err = do(c, word, size)
	}
	return err
}

func awaitMove(c net.Conn) error {
	for deadline := time.Now().Add(testnet.Patience); !rdmanet.Inspect(c).Moved; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("the connection never moved")
		}
	}
	return nil
}

// drainRole dials, and never reads. On "leave" it writes what the connection takes
// in a short time, prints how much all its Writes have counted, closes and exits.
func drainRole(args []string) error {
	data, counted := testament.Bytes(), 0
	return obey(args, true, func(c net.Conn, word string, size int) error {
		switch word {
		case "write":
			counted += size
			return write(c, data[counted-size:counted])
		case "drain":
			rdmanet.Drain(rdmanet.Inspect(c).Transport)
			return nil
		case "moved":
			return awaitMove(c)
		}
		_ = c.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		n, err := c.Write(data[counted:][:size])
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		fmt.Println(counted + n)
		if err = c.Close(); err == nil {
			syscall.Exit(0)
		}
		return err
	})
}

// hoardRole accepts, and reads nothing before "verify".
func hoardRole(args []string) error {
	return obey(args, false, func(c net.Conn, word string, size int) error {
		switch word {
		case "write":
			return testnet.Payload{Seed: 44, Size: size}.Send(c)
		case "moved":
			return awaitMove(c)
		}
		return testnet.Payload{Seed: testament.Seed, Size: size}.VerifyAll(c)
	})
}
