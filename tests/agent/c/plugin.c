/* Stands in for a stock device plugin: it listens on the socket that FAKE_SOCKET names, if any.
 *
 * For each line on stdin it prints the signals that have come since the last one. They stay
 * blocked, so the answer is exact as soon as their sender has returned from sending. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

int main(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    int server = -1;
    const char *name = getenv("FAKE_SOCKET");
    if (name) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        strncpy(address.sun_path, name, sizeof address.sun_path - 1);
        server = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
        if (bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 4096)) return 1;
    }
    while (getchar() != EOF) {
        for (int client; (client = accept(server, NULL, NULL)) >= 0;) close(client);
        struct timespec now = {0, 0};
        for (int number; (number = sigtimedwait(&signals, NULL, &now)) > 0;)
            printf("%s ", number == SIGHUP ? "HUP" : "TERM");
        puts("");
        fflush(stdout);
    }
    return 0;
}
