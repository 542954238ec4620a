package integration

import (
	"errors"
	"net"
	"slices"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// A rule tests one thing that Go's stacks expect of a connection, with both ends
// in this process.
type rule func(*testing.T, testnet.Network)

// sharedRules hold for TCP on Linux, and so for every transport.
var sharedRules = []rule{
	passesNettest,

	addressesAreTCPAddrs,
	filesAndBuffersReachTheStream,
	plainPeerGivesTheSameType,
	socketOptionsAreAccepted,
	isNotMistakenForTLS,
	closeWriteEndsOneDirection,
	closeReadEndsReading,
	readFromAndWriteToCopyEverything,
	readFromOutlastsThePeer,
	listenerHasADeadline,

	endOfStreamFollowsEveryByte,
	abortedStreamEndsInAReset,
	writeToAClosedPeerFails,
	deadlineErrorsAreTemporaryTimeouts,
	callsAfterCloseFailWithErrClosed,
	acceptOutlastsFailingClients,

	interruptedWriteCountsExactly,
	concurrentWritesDoNotInterleave,
	headersAndBodiesArriveWithoutAFlush,
	pastDeadlineAbortsAReadAndLosesNothing,
	pastDeadlineWakesABlockedWrite,
	expiredDeadlineFailsReadyCallsHarmlessly,
	emptyCallsDoNothing,
	bothSidesMayWriteBeforeReading,

	closeDoesNotWaitForTheReader,
	closeWakesBlockedCalls,
	closeMayRaceWithAnyCall,
	closeIgnoresAnExpiredDeadline,
	listenerCloseWakesEveryAccept,
	listenerCloseFreesThePortAndSparesConns,
	listenerCloseEndsUnacceptedConns,
	droppedConnIsCollected,

	connOutlivesTheDialContext,
	addressFormsWorkAsInPackageNet,
	wrongAddressesFailAsInPackageNet,
	refusedDialFailsAsInPackageNet,
	endedContextFailsAsInPackageNet,
	portInUseFailsAsInPackageNet,
}

// acceleratedRules are those that TCP does not keep.
var acceleratedRules = []rule{
	lifelineIsOutOfReach,
	resetIsLasting,
	closeWithUnreadInputKeepsTheResponse,
	readFromAFileThatJustFillsTheRing,
}

func TestContract(t *testing.T) {
	requireLinux(t)
	t.Run("net", func(t *testing.T) { runRules(t, testnet.Plain(), steadyCallsDoNotAllocate) })
	t.Run("tcp", func(t *testing.T) { runRules(t, testnet.TCP(), steadyCallsDoNotAllocate) })
	t.Run("shm", func(t *testing.T) { runRules(t, testnet.SharedMemory(t), steadyCallsDoNotAllocate) })
	// The simulated device allocates as it works.
	t.Run("sim", func(t *testing.T) { runRules(t, testnet.Sim(t, 1)) })
}

func TestRDMAContract(t *testing.T) {
	runRules(t, testnet.RDMA(t), steadyCallsDoNotAllocate)
}

func runRules(t *testing.T, n testnet.Network, extra ...rule) {
	t.Helper()
	rules := slices.Concat(extra, sharedRules, rawRules)
	if n.Transport != rdmanet.TCP {
		rules = append(rules, acceleratedRules...)
	}
	for _, check := range rules {
		t.Run(nameOf(check), func(t *testing.T) {
			leak.Check(t)
			check(t, n)
		})
	}
}

func passesNettest(t *testing.T, n testnet.Network) {
	l := n.Listener(t)
	// This runs inside nettest's subtests, so it must not end t.
	nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
		if client, err = n.Dial(t.Context(), "tcp", l.Addr().String()); err != nil {
			return nil, nil, nil, err
		}
		if server, err = l.Accept(); err != nil {
			return nil, nil, nil, errors.Join(err, client.Close())
		}
		stop = func() { _, _ = client.Close(), server.Close() }
		if err := errors.Join(checkTransport(n, client), checkTransport(n, server)); err != nil {
			stop()
			return nil, nil, nil, err
		}
		return client, server, stop, nil
	})
}
