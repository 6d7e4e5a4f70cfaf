<?php
// A must-use plugin: it keeps the site off the network, and adds a job that writes down when it starts and ends.

add_filter('pre_http_request', fn() => new WP_Error('blocked', 'The test site makes no requests.'));
add_filter('pre_wp_mail', '__return_false');
add_filter('pre_schedule_event', fn($result, $event) => $event->hook === 'journal' ? $result : false, 10, 2);

function write_line($file, $line) {
    file_put_contents(ABSPATH . $file, "$line\n", FILE_APPEND | LOCK_EX);
}

add_action('journal', function ($number) {
    write_line('journal.txt', "start $number");
    usleep($number === 0 ? 1500000 : 100000);  // The first outlasts WP_CRON_LOCK_TIMEOUT.
    write_line('journal.txt', "end $number");
});

// WordPress reads its lock and then sets it. Waiting in between for a second trigger makes that race happen each time.
add_filter('pre_set_transient_doing_cron', function ($value) {
    write_line('arrivals.txt', getmypid());
    for ($tries = 0; $tries < 400 && count(file(ABSPATH . 'arrivals.txt')) < 2; $tries++) {
        usleep(10000);
    }
    return $value;
});
