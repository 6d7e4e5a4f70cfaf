<?php
foreach (['DB_NAME', 'DB_USER', 'DB_PASSWORD', 'DB_HOST'] as $name) {
    define($name, getenv($name));
}
define('DB_CHARSET', 'utf8mb4');
define('WP_HOME', 'http://localhost');
define('WP_SITEURL', WP_HOME);
define('DISABLE_WP_CRON', true);
define('WP_CRON_LOCK_TIMEOUT', 1);  // In place of 60 seconds, so that a slow job is quick to test.
define('WP_HTTP_BLOCK_EXTERNAL', true);
define('AUTOMATIC_UPDATER_DISABLED', true);
$table_prefix = 'wp_';
require_once ABSPATH . 'wp-settings.php';
